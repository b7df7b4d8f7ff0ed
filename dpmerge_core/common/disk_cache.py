"""Results that are slow to compute, kept in the state folder. Any of them may be gone at any time.

An entry is one file, named by its key: a line with the format's version and a checksum, then bytes.
"""

import hashlib
import os
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path

from dpmerge_core.common import storage
from dpmerge_core.common.display import quoted
from dpmerge_core.common.errors import InputError

FORMAT_VERSION = 1
_SIZE = "DPMERGE_CACHE_MB"
_DEFAULT_MB = 1024
_KEPT_SECONDS = 30 * 24 * 3600
# No entry counts for less, which bounds their number too.
_LEAST_BYTES = 2**16

# Bytes written to each folder since this process last pruned it.
_written: dict[Path, int] = {}


def most_bytes() -> int:
    """0 where the cache is turned off."""
    given = os.environ.get(_SIZE, "").strip() or str(_DEFAULT_MB)
    if not (given.isdecimal() and len(given) < 12):
        raise InputError(
            f"{_SIZE} is {quoted(given)}. Give a whole number of megabytes, or 0 for no cache."
        )
    return int(given) * 2**20


def _source_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix):
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


# For keys, since the source changes more often than the version. It is read at import: a server
# may outlive an upgrade.
CODE = _source_digest()


def _folder() -> Path:
    return storage.home() / "cache"


def _heading(key: str, content: bytes) -> bytes:
    return f"dpmerge-cache {FORMAT_VERSION} {key} {zlib.crc32(content)}\n".encode()


def get(key: str) -> bytes | None:
    """None where the entry is missing, damaged or of another version."""
    with suppress(OSError, InputError), (_folder() / key).open("rb") as file:
        heading, content = file.readline(256), file.read()
        if heading == _heading(key, content):
            with suppress(OSError):
                os.utime(file.name)
            return content
    return None


def put(key: str, content: bytes) -> None:
    """A disk that is full or read-only only costs time."""
    most, size = most_bytes(), max(len(content), _LEAST_BYTES)
    if size > most // 4:
        return
    with suppress(OSError, InputError):
        (folder := _folder()).mkdir(exist_ok=True, mode=0o700)
        # Listing the folder is slow, so each pruning makes room for many entries.
        room = most // 16
        written = _written.get(folder, room) + size
        if written > room:
            _prune(folder, most - max(room, size))
            written = size
        _written[folder] = written
        storage.write_atomically(folder / key, _heading(key, content) + content)


def _prune(folder: Path, most: int) -> None:
    """Keeps what was used last."""
    found = []
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            status = file.stat()
            found.append((status.st_mtime, max(status.st_size, _LEAST_BYTES), file))
    for used, size, file in sorted(found, reverse=True):
        if (most := most - size) < 0 or used < time.time() - _KEPT_SECONDS:
            file.unlink(missing_ok=True)


def clear() -> None:
    shutil.rmtree(_folder(), ignore_errors=True)
