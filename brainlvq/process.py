"""Process-wide settings for brainlvq's own processes. A library must not impose them on its caller's."""

import atexit
import gc
import os
import sys

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
_MALLOC_OPTIONS = {-1: 512 << 20, -3: 32 << 20, -8: 1}


def tune_process() -> None:
    """Tune the interpreter, BLAS and the allocator. NumPy must not be imported yet."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads are never used, and spin as they start
    gc.set_threshold(100_000)  # imports create many objects and no garbage
    atexit.register(gc.freeze)  # skips the collection at exit
    sys.setswitchinterval(0.0005)  # lets the decompressing threads run during imports
    tune_allocator()


def tune_allocator() -> None:
    """Make glibc reuse freed memory. By default it returns a large array's pages, and faults them in again."""
    if "CS_GNU_LIBC_VERSION" in getattr(os, "confstr_names", ()):
        import ctypes

        libc = ctypes.CDLL(None)
        for option, value in _MALLOC_OPTIONS.items():
            libc.mallopt(option, value)
