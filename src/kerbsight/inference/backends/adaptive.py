"""Reducing a backend's thread count while other processes use the CPU cores."""

from kerbsight.inference.backends.base import Backend, ExportedModelBackend
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import CpuLoadMonitor


class AdaptiveBackend:
    """Runs `backend` with its thread count halved until each thread has a free core.

    Every operator waits for its slowest thread, so one preempted thread costs more than it contributes.
    A runtime's thread count is fixed at loading; halving limits the number of loaded copies.
    """

    def __init__(self, backend: ExportedModelBackend) -> None:
        self._max_threads = backend.threads
        self._backends = {backend.threads: backend}
        self._monitor = CpuLoadMonitor()

    def __call__(self, images: Array) -> tuple[Array, Array]:
        threads, free_core_count = self._max_threads, self._monitor.get_free_core_count()
        while threads > free_core_count:
            threads //= 2
        if threads not in self._backends:
            self._backends[threads] = self._backends[self._max_threads].with_threads(threads)
        return self._backends[threads](images)

    def create_parallel_backend(self, image_count: int) -> tuple[Backend, int]:
        backend, worker_count = self._backends[self._max_threads].create_parallel_backend(image_count)
        return backend if worker_count else self, worker_count
