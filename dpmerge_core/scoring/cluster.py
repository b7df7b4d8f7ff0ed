"""Hands scoring to a Dask cluster. Whatever the cluster does not finish is left to the caller."""

import atexit
import logging
import os
import re
import shlex
import sys
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from dpmerge_core.common import progress
from dpmerge_core.common.display import quoted, whole
from dpmerge_core.common.errors import InputError
from dpmerge_core.scoring import shipment
from dpmerge_core.scoring.jobs import Job, Result

if TYPE_CHECKING:
    from dpmerge_core.scoring.runner import Runner

# How the app's server learns the address.
VARIABLE = "DPMERGE_CLUSTER"
_ADDRESS = re.compile(r"((tcp|tls|wss?)://)?[\w.:\[\]-]+:\d{1,5}")
_CONNECT_SECONDS = 10.0
# Long enough for Dask to restart a worker that died.
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.004

_log = logging.getLogger("dpmerge")
_entered: list["Cluster"] = []
_of_variable: dict[str, "Cluster | None"] = {}
_connecting = threading.Lock()

# Takes a job's result, or a worker's reason for having none.
Keep = Callable[[Job, Result | str], None]
# Dask's futures, each with its job and the worker that it was meant for.
_Running = dict[Any, tuple[Job, str]]


@dataclass
class _Sent:
    """What the workers hold of one portfolio and its data.

    Each has a copy of its own. Dask would send all tasks to the holder of a shared one, and would
    drop the other replicas, with their networks, whenever they were idle.
    """

    packed: tuple[bytes, dict[str, str]] | None = None
    copies: dict[str, Any] = field(default_factory=dict)
    unfit: set[str] = field(default_factory=set)


class Cluster:
    def __init__(self, address: str) -> None:
        if not _ADDRESS.fullmatch(address):
            raise InputError(
                f"--cluster is {quoted(address)}. Give a Dask scheduler's address, such as "
                "tcp://127.0.0.1:8786."
            )
        try:
            import distributed
        except ImportError:
            command = shlex.join([sys.executable, "-m", "pip", "install", "dask[distributed]"])
            raise InputError(f"--cluster needs dpmerge's dask extra. Run: {command}") from None
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except Exception as error:  # Each transport has errors of its own.
            raise InputError(
                f"--cluster {address}: no Dask scheduler answers ({whole(error)}). Start one with "
                "`dask scheduler`, or leave the flag out."
            ) from None
        self.address = address
        self._sent = lru_cache(maxsize=2)(lambda runner: _Sent())
        self.warn = cache(lambda text: _log.warning("dpmerge: %s", text))  # each once
        self._empty_since: float | None = None

    def close(self) -> None:
        self._client.close()

    def run(self, runner: "Runner", jobs: Sequence[Job], keep: Keep, doing: str) -> None:
        """Calls `keep` as each job finishes, so that an interruption loses none that did."""
        sent, waiting = self._sent(runner), deque(jobs)
        running: _Running = {}
        try:
            while waiting or running:
                if not self._hand_out(runner, sent, waiting, running):
                    return
                # Workers may join or leave meanwhile.
                until = time.monotonic() + 0.5
                while time.monotonic() < until and not any(one.done() for one in running):
                    progress.report(1 - (len(waiting) + len(running)) / len(jobs), doing)
                    time.sleep(_POLL_SECONDS)
                for future in [one for one in running if one.done()]:
                    job, worker = running.pop(future)
                    if found := self._result(future, sent, worker):
                        keep(job, found)
                    elif worker in sent.unfit:
                        waiting.append(job)
        finally:
            # Dask cancels a task that nothing refers to.
            running.clear()

    def _hand_out(
        self, runner: "Runner", sent: _Sent, waiting: deque[Job], running: _Running
    ) -> bool:
        """One job for each idle thread. False where there is no use in waiting for a worker."""
        try:
            if self._client.status != "running":
                raise ConnectionError("the scheduler has gone")
            threads = self._client.nthreads()
            for worker in sent.copies.keys() - threads.keys():
                sent.copies.pop(worker, None)
            busy = Counter(worker for _, worker in running.values())
            for place in range(max(threads.values(), default=0)):
                for worker in sorted(threads.keys() - sent.unfit):
                    if waiting and busy[worker] <= place < threads[worker]:
                        future = self._submit(runner, sent, waiting[0], worker)
                        running[future] = waiting.popleft(), worker
        except Exception as error:
            self.warn(f"{self.address} cannot be used ({whole(error)}). Scoring goes on here.")
            return False
        if threads:
            self._empty_since = None
            return bool(threads.keys() - sent.unfit)
        self._empty_since = self._empty_since or time.monotonic()
        if time.monotonic() - self._empty_since < _PATIENCE_SECONDS:
            return True
        self.warn(f"{self.address} has no workers. Scoring goes on here until it has.")
        return False

    def _submit(self, runner: "Runner", sent: _Sent, job: Job, worker: str) -> Any:
        import dask

        # Dask moves the tasks of a worker that is lost, and builds its shipment again.
        where: dict[str, Any] = {"workers": [worker], "allow_other_workers": True}
        if (copy := sent.copies.get(worker)) is None or copy.cancelled():
            sent.packed = sent.packed or shipment.packed(runner)
            # Data that was scattered, as the warning advises, would be lost with its worker.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
                copy = sent.copies[worker] = self._client.submit(
                    shipment.Shipment, *sent.packed, key=f"data-{uuid.uuid4().hex}", **where
                )
        order = shipment.Order.of(job, runner.portfolio)
        key = f"score-{uuid.uuid4().hex}"
        return self._client.submit(shipment.score, copy, order, key=key, **where)

    def _result(self, future: Any, sent: _Sent, worker: str) -> Result | str | None:
        from distributed import KilledWorker

        try:
            # It may be lost with its worker just now, and another may never come.
            return future.result(timeout=_PATIENCE_SECONDS)
        except (KilledWorker, TimeoutError):
            return None
        except Exception as error:
            if not future.cancelled():
                sent.unfit.add(worker)
                self.warn(
                    f"the worker at {worker} is left out ({whole(error)}). Give it the same "
                    "packages as here, and the models' files under the same paths."
                )
            return None


@contextmanager
def cluster(address: str) -> Iterator[None]:
    """Within the block, a Dask cluster's workers score the checkpoints and the candidates.

    They are sent the validation data, and read the models' files under the same paths as here.

    Args:
        address: The scheduler's, such as 'tcp://127.0.0.1:8786'.

    Example:
        >>> from distributed import LocalCluster
        >>> portfolio = dpmerge.load_portfolio("runs")
        >>> data = dpmerge.load_validation("runs/validation.csv")
        >>> here = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        >>> with LocalCluster(n_workers=1, processes=False, **here) as local:
        ...     with dpmerge.cluster(local.scheduler_address):
        ...         dpmerge.solve(portfolio, epsilon=0.5, validation=data).reachable
        True
    """
    _entered.append(connected := Cluster(address))
    try:
        yield
    finally:
        _entered.remove(connected)
        connected.close()


def current() -> Cluster | None:
    if _entered or not (address := os.environ.get(VARIABLE)):
        return _entered[-1] if _entered else None
    with _connecting:
        if address not in _of_variable:
            try:
                _of_variable[address] = connected = Cluster(address)
                atexit.register(connected.close)
            except InputError as error:
                _of_variable[address] = None
                _log.warning("dpmerge: %s Scoring goes on here.", error)
        return _of_variable[address]


def forget() -> None:
    """The workers drop the validation data that they hold."""
    for one in filter(None, [*_entered, *_of_variable.values()]):
        one._sent.cache_clear()
