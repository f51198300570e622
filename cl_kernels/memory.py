"""Allocate device buffers from a pool, since the first write to a fresh page is slow."""

import threading
from typing import Any

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from cleanplate.cl_kernels.queue import make_device_error

MAX_IDLE_BYTES = 128 << 20  # of released buffers that the pool retains
SIZE_MANTISSA_BITS = 2  # of the pool's size classes


class BufferPool:
    """A thread-safe pool. A buffer returns to it when its last reference is dropped."""

    def __init__(self, context: cl.Context) -> None:
        self._pool = MemoryPool(ImmediateAllocator(cl.CommandQueue(context)), SIZE_MANTISSA_BITS)
        self._max_bytes = context.devices[0].max_mem_alloc_size / (1 + 2**-SIZE_MANTISSA_BITS)
        self._lock = threading.RLock()

    def allocate_buffer(self, byte_count: int) -> Any:
        """Return an uninitialised buffer; raise MachineError above the device's size limit."""
        if byte_count > self._max_bytes:
            raise make_device_error("ran out of memory", f"{byte_count} bytes in one buffer")
        with self._lock:
            if self._pool.managed_bytes - self._pool.active_bytes > MAX_IDLE_BYTES:
                self._pool.free_held()
            return self._pool.allocate(byte_count)
