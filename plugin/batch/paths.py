"""Compare files by identity, whatever the spelling of their paths, and detect their changes."""

import os
from collections.abc import Iterable
from pathlib import Path

from cleanplate.engine.storage.files import OutputExistsError
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.errors import CleanplateError

FileIdentity = tuple[int, int] | str  # device and inode, or the real path of a file not yet made


def get_file_identity(path: Path) -> FileIdentity:
    """Return one value for every path to a file: through links, `..` or a missing directory."""
    real_path = os.path.realpath(path)
    try:
        status = Path(real_path).stat()
    except OSError:
        return os.path.normcase(real_path)
    return status.st_dev, status.st_ino


def refuse_input_overwrite(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise CleanplateError if any of `output_paths` is the same file as one of `input_paths`."""
    identities = {get_file_identity(path): path for path in sorted(set(output_paths))}
    existing = {identity: p for identity, p in identities.items() if isinstance(identity, tuple)}
    for identity in map(get_file_identity, input_paths) if existing else ():
        if identity in existing:
            raise CleanplateError(
                f"the output {existing[identity]} is one of the inputs: name another"
            )


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Raise an error if `path` is a directory, or if it exists and `overwrite` is false."""
    if path.is_dir():
        raise CleanplateError(f"the output {path} is a directory: name another")
    if not overwrite and os.path.lexists(path):
        raise OutputExistsError(f"{path} already exists: give --overwrite, or name another output")


def refuse_unwritable(directory: Path) -> None:
    """Raise CleanplateError unless `directory` can be written in or created."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise CleanplateError(f"cannot write in {ancestor}: name a writable directory")


def get_file_signature(path: Path) -> str:
    """Return a file's size and modification time, which renaming it does not change."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def get_input_signature(path: Path) -> str:
    """Return a hash of a file's name, size and times, including the ctime that no tool can set."""
    return hash_json([path.name, get_file_signature(path), path.stat().st_ctime_ns])[:16]
