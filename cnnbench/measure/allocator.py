"""Keeps page faults out of timings: they can cost many times a layer's arithmetic."""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def keep_freed_memory() -> bool:
    """Stop glibc from returning large blocks to the system, after which every call faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def avoidable_faults() -> int:
    """This process's page faults so far, or 0 where the allocator cannot be told to avoid them."""
    if not keep_freed_memory():
        return 0
    import resource  # absent on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
