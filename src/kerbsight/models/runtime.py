"""Device selection, and the thread and allocator configuration of torch."""

import ctypes
import platform

import torch

from kerbsight.models.base import Detector
from kerbsight.utils.errors import KerbsightError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def select_device(name: str) -> torch.device:
    """Return the device for "cpu", "cuda" or "cuda:N". "auto" is CUDA if available, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = name.partition(":")
    if name != "cpu" and not (device_type == "cuda" and (index or "0").isdecimal()):
        raise KerbsightError(f"`device` must be auto, cpu, cuda or cuda:N, got '{name}'")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise KerbsightError(
            f"`device` '{name}' is not available: CUDA device count is {torch.cuda.device_count()}"
        )
    return torch.device(name)


def set_thread_count(threads: int) -> None:
    """Set the number of intra-op threads of torch."""
    torch.set_num_threads(threads)


def configure_cpu_runtime(threads: int) -> None:
    """Configure the process for training: set the thread count, and make malloc retain freed memory."""
    set_thread_count(threads)
    # By default, glibc returns freed activations to the kernel, which causes page faults in every step.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_THRESHOLD, 2**30)


def move_to_device(detector: Detector, device: torch.device) -> Detector:
    return detector.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
