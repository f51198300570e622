"""Arrays in a temporary file, so that memory use does not grow with the length of a shot."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.shot import Clip
from cleanplate.engine.image.window import Window
from cleanplate.errors import MachineError, explain_os_error

HAS_POSITIONAL_IO = hasattr(os, "preadv")  # Windows has none
MAX_DISK_CACHE_BYTES = 32 << 30  # for one clip
MAX_FREE_SPACE_FRACTION = 0.25  # of the temporary disk, for one clip


class _ArrayLocation(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ScratchFile:
    """A thread-safe mapping from keys to arrays, in an unnamed file that ends with the process.

    A full or failing temporary disk raises MachineError.
    """

    def __init__(self) -> None:
        self._locations: dict[Hashable, _ArrayLocation] = {}
        self._lock = threading.Lock()
        self.size = 0  # bytes

    @cached_property
    def _file(self) -> io.FileIO:
        """The file, which is created at the first write, under the lock."""
        with _convert_os_errors():
            # Unbuffered, so that closing it has nothing to write and cannot fail on a full disk.
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - finalize closes it
        weakref.finalize(self, file.close)
        return file

    def __contains__(self, key: Hashable) -> bool:
        return key in self._locations

    def __setitem__(self, key: Hashable, array: NDArray[Any]) -> None:
        array = np.ascontiguousarray(array)
        with self._lock:
            location = self._locations.get(key)
            if location is None or location[1:] != (array.shape, array.dtype):
                location = _ArrayLocation(self.size, array.shape, array.dtype)
                self.size += array.nbytes
            file = self._file
        self._transfer_array(file, location.offset, array, is_write=True)
        self._locations[key] = location

    def __getitem__(self, key: Hashable) -> NDArray[Any]:
        return self.read_rows(key, 0, self._locations[key].shape[0])

    def read_rows(self, key: Hashable, first_row: int, row_count: int) -> NDArray[Any]:
        """Return `self[key][first_row : first_row + row_count]`, reading only those rows."""
        offset, shape, dtype = self._locations[key]
        array = np.empty((row_count, *shape[1:]), dtype)
        self._transfer_array(self._file, offset + first_row * array[:1].nbytes, array)
        return array

    def _transfer_array(
        self, file: io.FileIO, offset: int, array: NDArray[Any], is_write: bool = False
    ) -> None:
        """Read or write all of a contiguous `array` at `offset`; one call may do only a part."""
        remaining = array.reshape(-1).view(np.uint8).data
        with _convert_os_errors():
            while remaining:
                if HAS_POSITIONAL_IO:  # threads then copy concurrently
                    transfer = os.pwritev if is_write else os.preadv
                    byte_count = transfer(file.fileno(), [remaining], offset)
                else:
                    with self._lock:
                        file.seek(offset)
                        byte_count = (file.write if is_write else file.readinto)(remaining) or 0
                if not byte_count:
                    return
                remaining, offset = remaining[byte_count:], offset + byte_count


class DiskCachedClip:
    """A Clip that reads each full frame of `clip` once, while the temporary disk has space."""

    def __init__(self, clip: Clip, canvas: Window) -> None:
        self._clip, self._canvas = clip, canvas
        self._frames = ScratchFile()
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        self._capacity_bytes = min(MAX_DISK_CACHE_BYTES, free_bytes * MAX_FREE_SPACE_FRACTION)

    def read_window(self, frame: int, window: Window) -> Image:
        """Return `window` of `frame`, as Clip.read_window does."""
        if frame in self._frames:
            return self._frames.read_rows(frame, window.y, window.height)[:, window.slices[1]]
        image = self._clip.read_window(frame, window)
        if window == self._canvas and self._frames.size + image.nbytes <= self._capacity_bytes:
            try:
                self._frames[frame] = image
            except MachineError:  # the disk has filled since, and the clip can be read again
                self._capacity_bytes = 0
        return image


@contextmanager
def _convert_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"cannot use a temporary file (TMPDIR): {explain_os_error(error)}"
        ) from error
