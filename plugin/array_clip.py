"""A caller's sequence of arrays as a clip, for the Python API."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError

Frames = Sequence[Image] | NDArray[Any]  # one image for each frame
PLATE_DTYPES = "uint8", "uint16", "float16", "float32", "float64"


class ArrayClip:
    """Arrays of one shape and type, numbered from `first_frame`. `name` is used in errors.

    The sequence need not be thread-safe: one thread reads it at a time.
    """

    def __init__(self, arrays: Frames, first_frame: int, name: str) -> None:
        if not _is_sequence(arrays):
            raise CleanplateError(
                f"there is no {name} to read in this {type(arrays).__name__}: "
                "give a list or an array of them"
            )
        self._arrays, self._name, self._lock = arrays, name, threading.Lock()
        self.frames = range(first_frame, first_frame + len(arrays))
        sample = convert_to_array(arrays[0], name)
        self.shape, self.dtype = sample.shape, sample.dtype
        self.channel_count = sample.shape[2] if sample.ndim == 3 else 1
        if sample.ndim not in (2, 3) or not sample.size or self.channel_count > 4:
            raise CleanplateError(
                f"a {name} cannot have the shape {sample.shape}: "
                "use (height, width) or (height, width, 1 to 4 channels)"
            )
        is_label_map = (
            name in ("matte", "keep", "avoid", "shade", "key") and self.dtype.kind in "biu"
        )
        if self.dtype.name not in PLATE_DTYPES and not is_label_map:
            raise CleanplateError(f"a {name} cannot be {self.dtype}: use {', '.join(PLATE_DTYPES)}")

    def wrap_matching(self, arrays: Frames, name: str) -> "ArrayClip":
        """Return a clip with this one's frames and size, from an array for each or one for all."""
        size = self.shape[:2]
        if isinstance(arrays, np.ndarray) and (
            arrays.ndim == 2 or arrays.shape[:2] == size != arrays.shape[1:3]
        ):
            arrays = [arrays] * len(self.frames)
        clip = ArrayClip(arrays, self.frames[0], name)
        if clip.frames != self.frames or clip.shape[:2] != size:
            raise CleanplateError(
                f"the {name} is {len(clip.frames)} of {clip.shape[:2]} and the plate "
                f"{len(self.frames)} of {size}: give one of the plate's size for each frame"
            )
        return clip

    def read_array(self, frame: int) -> Image:
        """Return `frame` in the caller's own shape and type."""
        with self._lock:
            array = convert_to_array(self._arrays[self.frames.index(frame)], self._name)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise CleanplateError(
                f"{self._name} {frame} is {array.dtype} {array.shape} and the first "
                f"{self.dtype} {self.shape}: give them all one shape and type"
            )
        return array

    def read_window(self, frame: int, window: Window) -> Image:
        """Return (height, width, channels). float64 becomes float32, and labels 0 or 255."""
        image = np.atleast_3d(self.read_array(frame))[window.slices]
        if image.dtype.name not in PLATE_DTYPES:
            return np.asarray((image > 0) * np.uint8(255))
        return np.ascontiguousarray(image, "f" if self.dtype == "d" else self.dtype.name)


def convert_to_array(image: object, name: str) -> Image:
    """Return `image` as an array, refusing what numpy cannot convert."""
    try:
        return np.asarray(image)
    except (TypeError, ValueError) as error:
        raise CleanplateError(f"a {name} is not an array ({error}): give a numpy array") from None


def _is_sequence(arrays: Any) -> bool:
    """Return whether `arrays` has items at the indices from 0 to its length, and at least one."""
    if isinstance(arrays, str | bytes) or getattr(arrays, "ndim", 1) == 0:
        return False
    if isinstance(arrays, Mapping) and arrays.keys() != set(range(len(arrays))):
        return False
    return hasattr(arrays, "__len__") and hasattr(arrays, "__getitem__") and len(arrays) > 0
