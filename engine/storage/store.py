"""A directory of named records of arrays. A record is complete or absent, and holds no code."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.storage.files import write_atomically
from cleanplate.errors import MachineError, explain_os_error

Record = dict[str, NDArray[Any]]

# It distinguishes the records that the cache may delete from a user's .npz files.
CACHED_RECORD_SUFFIX = ".cleanplate.npz"


@dataclass(frozen=True)
class RecordStore:
    """Each record is an uncompressed .npz file in `directory`, with a checksum for each array."""

    directory: Path
    is_cached: bool = False  # the cache owns the records, and a job can compute them again

    def read_record(self, name: str) -> Record | None:
        """Return the record `name`, or None if its file is missing or damaged.

        Raise MachineError if the file cannot be read, which does not show that it is damaged.
        """
        path = self.get_record_path(name)
        try:
            return _decode_record(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if self.is_cached and isinstance(error, PermissionError):
                return None  # another user of a shared cache wrote it
            raise MachineError(f"cannot read {path}: {explain_os_error(error)}") from error

    def write_record(self, name: str, record: Mapping[str, Any], replace: bool = True) -> None:
        """Write `record` (arrays, numbers or strings by key) atomically; see write_atomically."""
        path = self.get_record_path(name)
        with write_atomically(path, replace) as partial_path, partial_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **record)

    def get_record_path(self, name: str) -> Path:
        """Return the file of the record `name`, which need not exist."""
        return self.directory / (name + (CACHED_RECORD_SUFFIX if self.is_cached else ".npz"))


def _decode_record(content: bytes) -> Record | None:
    """Return the arrays in the bytes of an .npz file, or None if those bytes are invalid."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            # No checksum covers these fields, and a damaged comment length hides later members.
            if any(
                member.compress_type or member.flag_bits & 1 or member.comment for member in members
            ):
                return None
            # read() verifies the checksum, so numpy never allocates for a damaged shape.
            return {
                member.filename.removesuffix(".npy"): np.lib.format.read_array(
                    io.BytesIO(archive.read(member))
                )
                for member in members
            }
    except (zipfile.BadZipFile, EOFError, NotImplementedError, OverflowError, ValueError):
        return None
