"""List the OpenCL devices, and open one that works."""

import contextlib
import logging
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from cleanplate.cl_kernels import compat
from cleanplate.cl_kernels.device import Device, format_device_name, is_cpu
from cleanplate.cl_kernels.ops.common import compute_squares
from cleanplate.errors import MachineError

SUGGESTED_FIX = (
    "install the graphics driver or a CPU runtime: PoCL, or on x86-64 "
    "`pip install intel-opencl-rt intel-cmplr-lib-rt` (pip's --target omits its Linux library)"
)
PROBE_ITEM_COUNT = 16

logger = logging.getLogger(__name__)


def list_device_names() -> list[str]:
    """Return the names of the OpenCL devices, in the order in which `auto` tries them."""
    return [format_device_name(device) for device in _list_devices()]


def list_gpu_names() -> list[str]:
    """Return the names of the OpenCL devices that are GPUs."""
    return [format_device_name(device) for device in _list_devices() if not is_cpu(device)]


@cache
def open_device(selector: str = "auto", thread_count: int = 0) -> Device:
    """Return the first device that matches `selector` and runs a probe kernel correctly.

    `selector` is auto, cpu, gpu or part of a device name. A `thread_count` above 0 limits the
    cores of a CPU device. If none works, raise MachineError with any compiler log after line 1.
    """
    candidates = [device for device in _list_devices() if _matches_selector(device, selector)]
    if not candidates:
        names = ", ".join(list_device_names())
        suggested_fix = f"use one of {names}" if names else SUGGESTED_FIX
        condition = "" if selector == "auto" else f" that matches {selector!r}"
        raise MachineError(f"there is no OpenCL device{condition}: {suggested_fix}")
    causes: list[str] = []
    logs = ""
    for candidate in candidates:
        try:
            device = _probe_device(candidate, thread_count)
        except (cl.Error, MachineError) as error:
            cause, separator, log = str(error).partition("\n")
            causes.append(f"{format_device_name(candidate)}: {cause}")
            logs += separator + log
            continue
        if causes:
            logger.warning("using %s in place of %s%s", device.name, "; ".join(causes), logs)
        return device
    raise MachineError(
        f"no OpenCL device runs a kernel ({'; '.join(causes)}): {SUGGESTED_FIX}{logs}"
    )


def build_kernels() -> None:
    """Compile the kernels for every working device, so that the first job does not wait."""
    open_device()
    for name in list_device_names():
        with contextlib.suppress(MachineError):
            open_device(name)


@cache
@compat.preserve_signal_handlers()  # NVIDIA's and AMD's drivers replace them on enumeration
def _list_devices() -> list[cl.Device]:
    """Return discrete GPUs, then integrated GPUs, then CPUs."""
    platforms = compat.list_loader_platforms()
    if library_path := compat.find_cpu_runtime():
        try:
            platforms.append(compat.load_driver_platform(library_path))
        except OSError as error:
            logger.warning("the OpenCL CPU runtime %s did not load: %s", library_path, error)
    devices: list[cl.Device] = []
    for platform in dict.fromkeys(platforms):
        with contextlib.suppress(cl.Error):  # a platform reports an empty list as an error
            devices += platform.get_devices(cl.device_type.GPU | cl.device_type.CPU)
    return sorted(
        devices,
        key=lambda device: (is_cpu(device), device.host_unified_memory, format_device_name(device)),
    )


def _matches_selector(device: cl.Device, selector: str) -> bool:
    by_type = {"auto": True, "cpu": is_cpu(device), "gpu": not is_cpu(device)}
    by_type |= dict.fromkeys(("directml", "coreml"), by_type["gpu"])  # providers of ONNX Runtime
    return by_type.get(selector.lower(), selector.lower() in format_device_name(device).lower())


@compat.preserve_signal_handlers()
def _probe_device(candidate: cl.Device, thread_count: int) -> Device:
    """Open `candidate`; raise MachineError if the probe kernel's result is wrong."""
    if is_cpu(candidate) and 0 < thread_count < candidate.max_compute_units:
        partition: Any = [cl.device_partition_property.EQUALLY, thread_count]
        with contextlib.suppress(cl.Error):  # not every runtime supports partitioning
            candidate = candidate.create_sub_devices(partition)[0]
    device = Device(candidate)
    squares = device.download_array(compute_squares(device, PROBE_ITEM_COUNT))
    if not np.array_equal(squares, np.arange(PROBE_ITEM_COUNT) ** 2):
        raise MachineError("the probe kernel returned wrong values")
    return device
