"""Every ctypes call, private pyopencl name and driver workaround of this package."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

PYOPENCL_HOME = "PYOPENCL_HOME"  # pyopencl sets it on import, for the ICD loader in its wheel
CPU_RUNTIME_DISTRIBUTION = "intel-opencl-rt"
CPU_RUNTIME_PATHS = Path("lib/libintelocl.so"), Path("Library/bin/intelocl64.dll")
POCL_PLATFORM = "Portable Computing Language"
ENQUEUE_KERNEL_DISPATCH_INDEX = 59  # of clEnqueueNDRangeKernel in cl_khr_icd's dispatch table
SIGACTION_BYTES = 256  # an upper bound on sizeof(struct sigaction)

type WorkSize = tuple[int, ...]

_kernel_creation_lock = threading.Lock()


@contextlib.contextmanager
def _preserve_environment_variable(name: str) -> Iterator[None]:
    value = os.environ.get(name)
    try:
        yield
    finally:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


with _preserve_environment_variable(PYOPENCL_HOME):
    import pyopencl as cl

# pyopencl's disk caches need a writable home directory, and hold pickles.
cl._PYOPENCL_NO_CACHE = True


@contextlib.contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """Restore every signal action on exit; drivers replace them with LLVM's, which are fatal.

    The `signal` module cannot do this: it works on the main thread only.
    """
    numbers = () if sys.platform == "win32" else signal.valid_signals()
    actions = {number: ctypes.create_string_buffer(SIGACTION_BYTES) for number in numbers}
    for number, action in actions.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            ctypes.CDLL(None).sigaction(number, action, None)


def list_loader_platforms() -> list[cl.Platform]:
    """Return the platforms of the drivers that are registered with the ICD loader."""
    with _preserve_environment_variable(PYOPENCL_HOME), contextlib.suppress(cl.Error):
        os.environ[PYOPENCL_HOME] = str(Path(cl.__file__).parent)
        return list(cl.get_platforms())
    return []  # the loader reports an empty list as an error


def find_cpu_runtime() -> Path | None:
    """Return the library of the Intel CPU runtime's distribution, or None if there is none."""
    names = {path.name for path in CPU_RUNTIME_PATHS}
    for distribution in metadata.distributions(name=CPU_RUNTIME_DISTRIBUTION):
        recorded_paths = [path for path in distribution.files or () if path.name in names]
        # `pip install --target` moves data files after it has written the file list.
        for path in (*recorded_paths, *CPU_RUNTIME_PATHS):
            if (library_path := Path(str(distribution.locate_file(path)))).is_file():
                return library_path.resolve()
    return None


def load_driver_platform(library_path: Path) -> cl.Platform:
    """Return the platform of the OpenCL driver at `library_path`, or raise OSError.

    The ICD loader reads its driver list once a process, possibly for another library, so this
    queries the driver directly. Any loader can dispatch calls on the handle (cl_khr_icd).
    """
    get_address = ctypes.CDLL(str(library_path)).clGetExtensionFunctionAddress
    get_address.restype = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
    handle = ctypes.c_void_p()
    status = prototype(get_address(b"clIcdGetPlatformIDsKHR"))(1, ctypes.byref(handle), None)
    if not handle.value:
        raise OSError(f"clIcdGetPlatformIDsKHR returned status {status}")
    return cl.Platform.from_int_ptr(handle.value)


def has_launch_race(device: cl.Device) -> bool:
    """Return whether concurrent kernels can abort the process, as they do before PoCL 6."""
    return device.platform.name == POCL_PLATFORM and int(device.driver_version.split(".")[0]) < 6


def get_build_options(device: cl.Device) -> list[str]:
    """Return the compiler options for `device`.

    PoCL compiles barriers in nested loops very slowly, and a CPU's one-item groups need none.
    """
    is_pocl_cpu = device.platform.name == POCL_PLATFORM and device.type & cl.device_type.CPU
    return ["-cl-std=CL1.2", "-w", *(["-DSINGLE_ITEM_WORK_GROUPS"] if is_pocl_cpu else [])]


def can_export_binary(device: cl.Device) -> bool:
    """Return False for PoCL: it has its own cache, and an export compiles every kernel again."""
    return device.platform.name != POCL_PLATFORM


def create_kernel(program: cl.Program, name: str) -> cl.Kernel:
    """Return a new kernel object. pyopencl generates code for it, which is not thread-safe."""
    with _kernel_creation_lock:
        return cl.Kernel(program, name)


def set_kernel_arguments(kernel: Any, arguments: list[Any]) -> None:
    """Set all of `kernel`'s arguments: buffers, None for a null pointer, and bytes by value."""
    for index, argument in enumerate(arguments):
        # set_arg identifies bytes by catching C++ exceptions, which is slow.
        (kernel._set_arg_buf if isinstance(argument, bytes) else kernel.set_arg)(index, argument)


def bind_enqueue_kernel(
    queue: cl.CommandQueue,
) -> Callable[[cl.Kernel, WorkSize, WorkSize | None], int]:
    """Return `enqueue(kernel, global_size, local_size) -> status`, which releases the GIL.

    pyopencl holds the GIL in this call. The function pointer comes from the dispatch table of
    `queue`, so it does not depend on the name of the loader that pyopencl links.
    """
    pointer = ctypes.c_void_p
    dispatch_table = ctypes.POINTER(pointer).from_address(queue.int_ptr)
    function = ctypes.CFUNCTYPE(
        ctypes.c_int, pointer, pointer, ctypes.c_uint, *[pointer] * 3, ctypes.c_uint, *[pointer] * 2
    )(dispatch_table[ENQUEUE_KERNEL_DISPATCH_INDEX])

    def enqueue_kernel(
        kernel: cl.Kernel, global_size: WorkSize, local_size: WorkSize | None
    ) -> int:
        size_array = ctypes.c_size_t * len(global_size)
        sizes = size_array(*global_size), local_size and size_array(*local_size)
        return int(
            function(queue.int_ptr, kernel.int_ptr, len(global_size), None, *sizes, 0, None, None)
        )

    return enqueue_kernel
