"""A throwaway PostgreSQL cluster on loopback. The machine's own is never touched."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

PASSWORD = "not-a-secret"


def missing(what):
    """`.ci/run` has installed it, so there a skip would hide a fault."""
    stop = pytest.fail if os.environ.get("DPMERGE_TEST_SERVERS") else pytest.skip
    stop(f"no {what}: `.ci/run` installs it")


def binaries():
    """Debian keeps them off PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and Path(found[-1]).resolve().parent


class Cluster:
    def __init__(self, folder):
        self.folder, self.names, self.process = folder, itertools.count(), None
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.options = {"cwd": folder, "env": os.environ | {"LC_ALL": "C"}}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.options |= {"user": "postgres", "group": "postgres", "extra_groups": []}
            for path in (folder, folder / "password"):
                shutil.chown(path, "postgres", "postgres")
        words = "data --username dpmerge --pwfile password --auth md5 --encoding UTF8 --no-sync"
        subprocess.run([binaries() / "initdb", *words.split()], check=True, **self.options)

    def url(self, name):
        return f"postgresql://dpmerge:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def connect(self, url=None):
        import psycopg

        return psycopg.connect(url or self.url("postgres"), autocommit=True, connect_timeout=5)

    def new_database(self):
        """The URL of an empty database."""
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {(name := f'ledger{next(self.names)}')}")
        return self.url(name)

    def start(self):
        """Returns once it answers. It does nothing to one that is running."""
        import psycopg

        # Without fsync, a commit still outlives the server's death, though not the machine's.
        words = f"-D data -h 127.0.0.1 -p {self.port} -F -c unix_socket_directories="
        words += " -c max_connections=300 -c shared_buffers=32MB -c dynamic_shared_memory_type=mmap"
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            # It gives up while a killed process still holds the shared memory.
            if self.process is None or self.process.poll() is not None:
                with (self.folder / "log").open("a") as log:
                    self.process = subprocess.Popen(
                        [binaries() / "postgres", *words.split()], stderr=log, **self.options
                    )
            with suppress(psycopg.OperationalError), self.connect():
                return
            time.sleep(0.1)
        pytest.fail(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def kill(self):
        """As a crash would: SIGKILL to the server and each of its processes."""
        if self.process.poll() is not None:
            return
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no more
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()


@contextmanager
def cluster():
    if not binaries():
        missing("PostgreSQL")
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory(prefix="dpmerge-postgres-") as folder:
        server = Cluster(Path(folder))
        try:
            server.start()
            yield server
        finally:
            if server.process:
                server.process.send_signal(signal.SIGQUIT)
                server.process.wait()
