"""Build the kernels for a device, and cache the binary on disk."""

import contextlib
import uuid
import warnings
from importlib import resources
from typing import Any

import pyopencl as cl
import xxhash

from cleanplate import directories
from cleanplate.cl_kernels import compat
from cleanplate.errors import MachineError

# In build order.
SOURCE_NAMES = (
    "common",
    "poisson",
    "pixels",
    "align",
    "sample",
    "stack",
    "patch",
    "embed",
    "offsets",
)


def read_kernel_source() -> str:
    """Return the concatenated .cl files, with #line directives for the compiler's log."""
    directory = resources.files("cleanplate.cl_kernels.ops")
    return "".join(
        f'#line 1 "{name}.cl"\n' + (directory / f"{name}.cl").read_text("utf-8")
        for name in SOURCE_NAMES
    )


def build_program(context: cl.Context, device_name: str) -> cl.Program:
    """Return the program for `context`'s device, from the install, the user's cache or source.

    If compilation fails, raise MachineError with the compiler's log after the first line.
    """
    device, source = context.devices[0], read_kernel_source()
    key = xxhash.xxh3_128_hexdigest(f"{device_name}{device.driver_version}{source}".encode())
    binary_paths = [
        directory / "kernels" / f"{key}.bin"
        for directory in (directories.get_data_directory(), directories.get_user_cache_directory())
        if compat.can_export_binary(device)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some compilers log every success
        for path in binary_paths:
            with contextlib.suppress(OSError, cl.Error):
                program = cl.Program(context, [device], [path.read_bytes()])
                program.build()
                return program
        program = cl.Program(context, source)
        try:
            program.build(compat.get_build_options(device))
        except cl.Error as error:
            get_build_info: Any = program.get_build_info
            log = get_build_info(device, cl.program_build_info.LOG).strip()
            raise MachineError(f"the kernels did not compile\n{log or error}") from error
    for path in binary_paths:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(f".{uuid.uuid4().hex}")
            temporary_path.write_bytes(program.binaries[0])
            temporary_path.replace(path)
            break
    return program
