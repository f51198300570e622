"""An open OpenCL device: its arrays, transfers and kernel launches."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray

from cleanplate.cl_kernels.compat import WorkSize
from cleanplate.cl_kernels.memory import BufferPool
from cleanplate.cl_kernels.program import build_program
from cleanplate.cl_kernels.queue import INLINE_EXTENSION, DeviceQueue, make_device_error

GPU_WORK_GROUP_SIZE = 256
MAX_UNPOOLED_BYTES = 16 << 10  # an upload up to this size does not wait for the queue


@dataclass(frozen=True)
class DeviceArray:
    """A C-contiguous array in device memory."""

    buffer: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(map(int, self.shape)) * self.dtype.itemsize


type KernelArgument = DeviceArray | bytes | None  # a pointer, a packed value or a null pointer


class Device:
    """Each thread has its own queue: call `finish_queue` before another thread uses an array."""

    def __init__(self, device: cl.Device) -> None:
        self.name = format_device_name(device)
        self._device = device
        self._context = cl.Context([device])
        self._program = build_program(self._context, self.name)
        self._pool = BufferPool(self._context)
        self._thread_state = threading.local()

    def upload_array(self, array: NDArray[Any], dtype: DTypeLike | None = None) -> DeviceArray:
        """Return a device copy of `array`, converted to `dtype` if that is given."""
        contiguous = np.ascontiguousarray(array, dtype)
        if contiguous.nbytes <= MAX_UNPOOLED_BYTES:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            buffer = cl.Buffer(self._context, flags, hostbuf=contiguous)
        else:
            buffer = self._pool.allocate_buffer(contiguous.nbytes)
            self._queue.copy_blocking(buffer, contiguous)
        return DeviceArray(buffer, array.shape, contiguous.dtype)

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> DeviceArray:
        """Return an uninitialised array."""
        dtype = np.dtype(dtype)
        byte_count = math.prod(map(int, shape)) * dtype.itemsize
        return DeviceArray(self._pool.allocate_buffer(byte_count), shape, dtype)

    def allocate_zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        """Return a float32 array of zeros."""
        array, zero = self.allocate_array(shape), np.zeros(1, np.float32)
        cl.enqueue_fill_buffer(self._queue.command_queue, array.buffer, zero, 0, array.nbytes)
        self._queue.pending_buffers.append(array)
        return array

    def download_array(self, array: DeviceArray) -> NDArray[Any]:
        """Return a host copy of `array`, after this thread's kernels have completed."""
        result = np.empty(array.shape, array.dtype)
        self._queue.copy_blocking(result, array.buffer)
        return result

    def finish_queue(self) -> None:
        """Block until this thread's commands have completed."""
        self._queue.finish_commands()

    @contextlib.contextmanager
    def use_all_cores(self) -> Iterator[None]:
        """Run this thread's kernels on every core of a CPU device, for a long serial stage."""
        previous_queue = self._queue
        if previous_queue.is_inline and self._device.max_compute_units > 1:
            self._thread_state.queue = DeviceQueue(self._context, self._program, is_inline=False)
        try:
            yield
        finally:
            self.finish_queue()
            self._thread_state.queue = previous_queue

    def launch_kernel(
        self, kernel_name: str, global_size: WorkSize, *arguments: KernelArgument
    ) -> None:
        """Enqueue a kernel over `global_size` work-items. Only `cl_kernels.ops` calls this."""
        self._queue.enqueue_kernel(kernel_name, global_size, None, _unwrap_buffers(arguments))

    def launch_work_groups(
        self, kernel_name: str, group_count: int, *arguments: KernelArgument
    ) -> None:
        """Enqueue a kernel over `group_count` work-groups of `get_work_group_size` items."""
        group_size = self.get_work_group_size(kernel_name)
        self._queue.enqueue_kernel(
            kernel_name, (group_count * group_size,), (group_size,), _unwrap_buffers(arguments)
        )

    def get_work_group_size(self, kernel_name: str) -> int:
        """Return 1 on a CPU; on a GPU, GPU_WORK_GROUP_SIZE or the kernel's limit if lower."""
        if is_cpu(self._device):
            return 1
        limit: Any = self._queue.get_kernel(kernel_name).get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
        )
        return min(GPU_WORK_GROUP_SIZE, int(limit))

    @property
    def _queue(self) -> DeviceQueue:
        if not hasattr(self._thread_state, "queue"):
            is_inline = INLINE_EXTENSION in self._device.extensions.split()
            self._thread_state.queue = DeviceQueue(self._context, self._program, is_inline)
        queue: DeviceQueue = self._thread_state.queue
        return queue


@contextlib.contextmanager
def explain_device_errors() -> Iterator[None]:
    """Convert a pyopencl error to a MachineError that suggests a fix."""
    try:
        yield
    except cl.Error as error:
        cause = "ran out of memory" if isinstance(error, cl.MemoryError) else "failed"
        raise make_device_error(cause, str(error).splitlines()[0]) from error


def format_device_name(device: cl.Device) -> str:
    """Return "device (platform)", the name that `--device` is matched against."""
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def is_cpu(device: cl.Device) -> bool:
    """Return whether `device` is of OpenCL's CPU type."""
    return bool(device.type & cl.device_type.CPU)


def _unwrap_buffers(arguments: tuple[KernelArgument, ...]) -> list[Any]:
    return [value.buffer if isinstance(value, DeviceArray) else value for value in arguments]
