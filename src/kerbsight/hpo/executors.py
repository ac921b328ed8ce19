"""Executors that run tasks in this process, in worker processes, or on a Dask cluster."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from kerbsight.utils.errors import KerbsightError

WORKER_INDEX_VARIABLE = "KERBSIGHT_WORKER"
CONNECT_TIMEOUT_SECONDS = 15
RESPONSE_TIMEOUT_SECONDS = 60


def make_completed_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class InlineExecutor:
    """Runs each task synchronously in this process. Also the base class of the other executors."""

    crash_exceptions: tuple[type[BaseException], ...] = ()
    """The exceptions that a task's future raises if its worker crashed."""
    is_remote = False
    threads_per_worker: int | None = None
    """Set only where the workers divide this machine's threads."""

    def get_worker_count(self) -> int:
        return 1

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return make_completed_future(function(*arguments))

    def close(self) -> None:
        """Stop all running tasks."""


class ProcessExecutor(InlineExecutor):
    """Uses one single-process pool per worker, since a crashed process breaks its whole pool."""

    crash_exceptions = (BrokenExecutor,)
    is_remote = True

    def __init__(self, worker_count: int, threads: int) -> None:
        self.threads_per_worker = threads
        self._pools = [self._create_pool(index) for index in range(worker_count)]
        self._last_futures: dict[int, Future[Any]] = {}

    def get_worker_count(self) -> int:
        return len(self._pools)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        busy_indices = {index for index, future in self._last_futures.items() if not future.done()}
        index = min(set(range(len(self._pools))) - busy_indices)
        try:
            self._last_futures[index] = self._pools[index].submit(function, *arguments)
        except BrokenExecutor:
            self._pools[index] = self._create_pool(index)
            self._last_futures[index] = self._pools[index].submit(function, *arguments)
        return self._last_futures[index]

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(kill_workers=True)

    def _create_pool(self, index: int) -> Any:
        # Unlike the standard library's pool, loky's accepts lambdas and needs no `__main__` guard or fork.
        from loky import ProcessPoolExecutor

        environment = {WORKER_INDEX_VARIABLE: str(index), "OMP_NUM_THREADS": str(self.threads_per_worker)}
        return ProcessPoolExecutor(1, initializer=_exit_with_parent, initargs=(os.getpid(),), env=environment)


class DaskExecutor(InlineExecutor):
    """Runs one task at a time per connected worker. Dask reruns the tasks of a crashed worker."""

    is_remote = True

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client, KilledWorker
        except ModuleNotFoundError:
            raise KerbsightError("`cluster` requires Dask: pip install 'kerbsight[cluster]'") from None
        try:
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise KerbsightError(f"no Dask scheduler responds at `cluster` {address!r}: {error}") from error
        self._address = address
        self._executor = self._client.get_executor(pure=False)
        self.crash_exceptions = (KilledWorker,)

    def get_worker_count(self) -> int:
        from distributed.client import ClosedClientError

        try:
            if self._client.status != "running":
                raise self._create_connection_error()
            return max(1, len(self._client.nthreads(callback_timeout=RESPONSE_TIMEOUT_SECONDS)))
        except (OSError, ClosedClientError) as error:
            raise self._create_connection_error() from error

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        from distributed.client import ClosedClientError

        result: Future[Any] = Future()

        def forward_outcome(dask_future: Future[Any]) -> None:
            # Dask cancels every task when it loses the connection to the scheduler.
            if dask_future.cancelled():
                result.set_exception(self._create_connection_error())
            elif error := dask_future.exception():
                result.set_exception(error)
            else:
                result.set_result(dask_future.result())

        try:
            self._executor.submit(function, *arguments).add_done_callback(forward_outcome)
        except ClosedClientError as error:
            raise self._create_connection_error() from error
        return result

    def close(self) -> None:
        """Disconnect, which makes the scheduler release this client's tasks."""
        self._client.close()

    def _create_connection_error(self) -> KerbsightError:
        return KerbsightError(
            f"lost the connection to the Dask scheduler at {self._address}; "
            "restart it, and continue a run with `resume`"
        )


def create_executor(worker_count: int, cluster_address: str | None, threads: int) -> InlineExecutor:
    """Return the executor for `worker_count` local processes, which divide `threads`, or for a cluster."""
    if worker_count < 1:
        raise KerbsightError(f"`workers` must be >= 1, got {worker_count!r}")
    if cluster_address and worker_count > 1:
        raise KerbsightError(f"`workers` must be 1 when `cluster` is set, got {worker_count!r}")
    if cluster_address:
        return DaskExecutor(cluster_address)
    if worker_count == 1:
        return InlineExecutor()
    return ProcessExecutor(worker_count, max(1, threads // worker_count))


def _exit_with_parent(driver_pid: int) -> None:
    """Exit this worker when the driver exits, since a killed driver cannot stop its workers."""
    import psutil

    def wait_for_driver() -> None:
        psutil.Process(driver_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_for_driver, daemon=True).start()
