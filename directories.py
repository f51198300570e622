"""The directories that persist between runs."""

import os
import sys
from pathlib import Path

import platformdirs


def get_solve_cache_directory() -> Path:
    """Return the directory of the solve cache, which may be deleted at any time."""
    return _read_path_variable("CLEANPLATE_CACHE") or get_user_cache_directory() / "solves"


def get_data_directory() -> Path:
    """Return the directory for models and built kernels, by default in the Python environment."""
    return _read_path_variable("CLEANPLATE_DATA") or Path(sys.prefix) / "share" / "cleanplate"


def get_user_cache_directory() -> Path:
    """Return the per-user directory for files that cannot be written into a read-only install."""
    return platformdirs.user_cache_path("cleanplate")


def expand_user(path: str | Path) -> Path:
    """Return `path` with ~ expanded. Path.expanduser raises for a name such as ~plate.exr."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _read_path_variable(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return expand_user(value) if value else None
