"""Atomic file writes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cleanplate.errors import CleanplateError, MachineError, explain_os_error

PARTIAL_SUFFIX = ".cleanplate-partial"
# The end of a name has the frame number, and 50 characters fit in any file system's limit.
PARTIAL_STEM_CHARACTERS = 50


class OutputExistsError(CleanplateError):
    """A file is already at a path that may not be replaced."""


@contextmanager
def write_atomically(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden partial file to write, and rename it to `path` if the block succeeds.

    With `replace=False`, raise OutputExistsError if anything is at `path` by then: of several
    concurrent writers exactly one succeeds. An OSError is raised as MachineError.
    """
    partial_path = path.with_name(f".{_shorten_name(path)}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial_path
        if replace:
            partial_path.replace(path)
        else:
            _publish_exclusively(partial_path, path)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {explain_os_error(error)}") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def get_partial_target(name: str) -> str | None:
    """Return the end of the name that a partial file will take, or None for any other `name`."""
    is_partial = name.startswith(".") and name.endswith(PARTIAL_SUFFIX)
    return name[1:].rsplit(".", 2)[0] if is_partial else None


def delete_partial_files(paths: Sequence[Path]) -> None:
    """Delete the partial files that killed jobs left for `paths`, which share a directory."""
    target_names = set(map(_shorten_name, paths))
    for partial_path in paths[0].parent.glob(f".*{PARTIAL_SUFFIX}") if paths else ():
        if get_partial_target(partial_path.name) in target_names:
            with suppress(OSError):
                partial_path.unlink()


def _publish_exclusively(partial_path: Path, path: Path) -> None:
    """Give a complete file the name `path`, or raise OutputExistsError if that name is taken."""
    try:
        path.hardlink_to(partial_path)
        return
    except OSError:
        pass  # the name is taken, or the file system has no hard links (exFAT, some SMB shares)
    try:
        path.touch(exist_ok=False)  # reserves the name atomically
    except FileExistsError:
        raise OutputExistsError(
            f"{path} already exists, and another job may have written it: use another output path"
        ) from None
    try:
        partial_path.replace(path)
    except BaseException:
        path.unlink()
        raise


def _shorten_name(path: Path) -> str:
    return path.name[-PARTIAL_STEM_CHARACTERS:]
