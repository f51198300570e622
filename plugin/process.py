"""Settings for a process that Cleanplate owns. A program that imports it keeps its own."""

import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from glibc's malloc.h
TRIM_THRESHOLD_BYTES, MMAP_THRESHOLD_BYTES = 128 << 20, 16 << 20
GC_THRESHOLD_ALLOCATIONS = 50_000  # the default traverses every imported module many times


def configure_process() -> None:
    """Tune BLAS threads, garbage collection and malloc. Call it before numpy is imported."""
    # Frames already run on threads, so a pool inside numpy would exceed a thread limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(GC_THRESHOLD_ALLOCATIONS)
    if platform.libc_ver()[0] == "glibc":  # by default it maps new pages for each frame's arrays
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
