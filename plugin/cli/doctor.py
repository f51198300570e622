"""The `setup` and `doctor` commands: prepare an install, and test it on this machine."""

import platform
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from cleanplate import directories
from cleanplate.errors import CleanplateError


def prepare_install(weights_directory: Path | None, report_message: Callable[[str], None]) -> None:
    """Build the models and the kernels into the install, so that it can then be read-only.

    If `weights_directory` is None, weights come from CLEANPLATE_WEIGHTS or Hugging Face.
    """
    from cleanplate.cl_kernels import discovery
    from cleanplate.onnx_models.sam2 import build

    report_message(f"Models: {build.prepare_graphs(weights_directory)}")
    discovery.build_kernels()
    report_message(f"Kernels: built for {', '.join(discovery.list_device_names())}")


def check_install(device: str, report_message: Callable[[str], None]) -> bool:
    """Run and report one check of each component on `device`. Return whether all of them pass."""
    report_message(f"{get_version()}, Python {platform.python_version()}, {platform.platform()}")
    data_directory = directories.get_data_directory()
    report_message(f"Installed in {sys.prefix}; models and kernels in {data_directory}")
    checks: dict[str, Callable[[], str]] = {
        "Kernels": lambda: _check_kernels(device),
        "Models": lambda: _check_models(device),
        "Files": _check_media_libraries,
        "Cache": _check_cache,
    }
    all_passed = True
    for name, check in checks.items():
        try:
            report_message(f"ok    {name}: {check()}")
        except (CleanplateError, OSError, ImportError) as error:
            suggested_fix = ": install Cleanplate again" if isinstance(error, ImportError) else ""
            report_message(f"FAIL  {name}: {error}{suggested_fix}")
            all_passed = False
    return all_passed


def get_version() -> str:
    """Return the product's name and installed version, such as "Cleanplate 0.1.0"."""
    try:
        return f"Cleanplate {version('cleanplate')}"
    except PackageNotFoundError:
        return "Cleanplate, from its source"


def _check_kernels(device: str) -> str:
    from cleanplate.cl_kernels import discovery

    selected_name = discovery.open_device(device, 1).name
    other_names = ", ".join(name for name in discovery.list_device_names() if name != selected_name)
    return f"ran on {selected_name}" + (f"; also listed: {other_names}" if other_names else "")


def _check_models(device: str) -> str:
    from cleanplate.cl_kernels import discovery
    from cleanplate.onnx_models.sam2 import probe

    return f"SAM 2.1 ran on {probe.probe_sam2(device, discovery.list_gpu_names)}"


def _check_media_libraries() -> str:
    import av
    import OpenImageIO

    return f"OpenImageIO {OpenImageIO.VERSION_STRING}, FFmpeg {av.ffmpeg_version_info}"


def _check_cache() -> str:
    from cleanplate.engine.storage.cache import Cache

    cache = Cache()
    store_directory = cache.open_store("doctor").directory
    with suppress(OSError):  # a concurrent check may have removed it
        store_directory.rmdir()
    if store_directory.parent != cache.directory:
        return (
            f"{cache.directory} cannot be written, so solves are kept in {tempfile.gettempdir()} "
            "until each job ends; name another directory in CLEANPLATE_CACHE to keep them"
        )
    return f"{cache.directory}, up to {cache.limit_bytes / 1e9:g} GB"
