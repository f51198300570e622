"""One thread's OpenCL command queue and kernel objects."""

import threading
import weakref
from functools import cache, partial
from typing import Any

import pyopencl as cl

from cleanplate.cl_kernels import compat
from cleanplate.cl_kernels.compat import WorkSize
from cleanplate.errors import MachineError

INLINE_EXTENSION, INLINE_QUEUE_PROPERTY = "cl_intel_exec_by_local_thread", 1 << 31
MAX_PENDING_COMMANDS = 64

_serial_launch_lock = threading.Lock()  # process-wide, as is the PoCL state that it protects


class DeviceQueue:
    """An in-order queue. With `is_inline`, kernels run synchronously on the calling thread.

    That suits callers whose threads already occupy every core.
    """

    def __init__(self, context: cl.Context, program: cl.Program, is_inline: bool) -> None:
        properties: Any = INLINE_QUEUE_PROPERTY if is_inline else 0
        self.command_queue = cl.CommandQueue(context, properties=properties)
        self.is_inline = is_inline
        self.pending_buffers: list[object] = []  # the pool must not reuse these until completion
        self.get_kernel = cache(partial(compat.create_kernel, program))
        self._enqueue_inline = compat.bind_enqueue_kernel(self.command_queue) if is_inline else None
        self._is_serialised = compat.has_launch_race(context.devices[0])
        weakref.finalize(
            self, _drain_queue, self.command_queue, self.pending_buffers
        ).atexit = False

    def enqueue_kernel(
        self, name: str, global_size: WorkSize, local_size: WorkSize | None, arguments: list[Any]
    ) -> None:
        """Enqueue the kernel `name`, and retain the buffers in `arguments` until it completes."""
        kernel = self.get_kernel(name)
        compat.set_kernel_arguments(kernel, arguments)
        if self._enqueue_inline:
            if status := self._enqueue_inline(kernel, global_size, local_size):
                raise make_device_error("failed", f"kernel {name} returned status {status}")
        elif self._is_serialised:
            with _serial_launch_lock:
                cl.enqueue_nd_range_kernel(self.command_queue, kernel, global_size, local_size)
                self.finish_commands()
        else:
            cl.enqueue_nd_range_kernel(self.command_queue, kernel, global_size, local_size)
            self.pending_buffers.append(arguments)
            if len(self.pending_buffers) > MAX_PENDING_COMMANDS:
                self.finish_commands()

    def copy_blocking(self, destination: Any, source: Any) -> None:
        """Copy between a buffer and a numpy array, after every earlier command has completed."""
        cl.enqueue_copy(self.command_queue, destination, source)
        self.pending_buffers.clear()

    def finish_commands(self) -> None:
        """Block until every enqueued command has completed."""
        _drain_queue(self.command_queue, self.pending_buffers)


def make_device_error(cause: str, detail: str) -> MachineError:
    """Return the error for a device that fails during a job; `cause` is a verb phrase."""
    suggested_fix = "close other programs, or use --device cpu"
    return MachineError(f"the OpenCL device {cause} ({detail}): {suggested_fix}")


def _drain_queue(command_queue: cl.CommandQueue, pending_buffers: list[object]) -> None:
    command_queue.finish()
    pending_buffers.clear()
