"""Extract a matte from an image clip, in the same way for every interface."""

import threading
from collections.abc import Sequence

import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.scratch import DiskCachedClip
from cleanplate.errors import CleanplateError
from cleanplate.plugin.matte_noise import NOISE, estimate_black_level, get_white_level

DEFAULT_CHANNEL_NAMES = {1: "Y", 2: "YA", 3: "RGB", 4: "RGBA"}  # by channel count
CHANNEL_ABBREVIATIONS = {"red": "r", "green": "g", "blue": "b", "alpha": "a"}


def normalize_channel_name(channel: str) -> str:
    """Return `channel` in lower case without its layer: `a` for A, rgba.alpha and boom.A."""
    name = channel.rpartition(".")[2].lower()
    return CHANNEL_ABBREVIATIONS.get(name, name)


class Matte:
    """One channel of `image_clip` as a clip of masks, with a noisy or raised black set to zero.

    If `channel` is empty the matte is alpha. It is the first channel instead if there is no alpha,
    if alpha is solid on every frame of `shot`, or if alpha is zero on every frame and the first
    channel is mostly black and white. `image_clip` must be zero outside its data window.
    `channel_names` defaults to Y, YA, RGB or RGBA. `is_legacy` applies the rules of release 0.1.0,
    which kept the black level and used an empty alpha.
    """

    def __init__(
        self,
        image_clip: Clip,
        shot: Shot,
        channel: str = "",
        invert: bool = False,
        channel_names: Sequence[str] = (),
        is_legacy: bool = False,
    ) -> None:
        self._image_clip, self._shot, self._is_legacy = image_clip, shot, is_legacy
        self._channel, self._invert, self._channel_names = channel, invert, channel_names
        self._channel_index: int | None = None
        self._is_label_map: bool | None = None
        self._lock = threading.RLock()

    def read_window(self, frame: int, window: Window) -> Mask:
        """Return (height, width): unsigned integers as stored, or float32 from 0 to 1."""
        matte = self._read_channel(frame)
        displayed = matte[self._shot.display.slices]
        black_level = 0 if self._is_legacy else estimate_black_level(displayed)
        if black_level and not (_is_faint_integer(displayed) and self._detect_label_map()):
            matte = matte * (matte > black_level)
        return matte[window.slices]

    def _read_channel(self, frame: int) -> Mask:
        """Return the selected channel on the whole canvas, inverted if that was requested."""
        image = np.atleast_3d(self._image_clip.read_window(frame, self._shot.canvas))
        with self._lock:
            if self._channel_index is None:
                self._channel_index = self._select_channel(image)
        matte = image[..., self._channel_index]
        if matte.dtype.kind == "u":
            return ~matte if self._invert else np.ascontiguousarray(matte)
        matte = np.fmax(convert_to_float(matte), 0)  # fmax maps NaN to zero
        matte = np.minimum(matte, 1)
        return 1 - matte if self._invert else matte

    def _detect_label_map(self) -> bool:
        """Return whether the shot's values are small object indices on a background of zero."""
        with self._lock:
            if self._is_label_map is None:
                has_zero = False
                for matte in map(self._read_channel, self._shot.frames):
                    if not _is_faint_integer(matte):
                        has_zero = False
                        break
                    has_zero |= not matte[self._shot.display.slices].all()
                self._is_label_map = has_zero
            return self._is_label_map

    def _select_channel(self, sample_image: Image) -> int:
        names = list(
            self._channel_names or DEFAULT_CHANNEL_NAMES.get(sample_image.shape[2], "RGBA")
        )
        short_names = [normalize_channel_name(name) for name in names]
        if self._channel in names:
            return names.index(self._channel)
        if self._channel:
            if normalize_channel_name(self._channel) in short_names:
                return short_names.index(normalize_channel_name(self._channel))
            raise CleanplateError(
                f"the matte has no channel named {self._channel}: use {', '.join(names)}"
            )
        if "a" not in short_names or len(names) == 1:
            return 0
        alpha_index, canvas, display = short_names.index("a"), self._shot.canvas, self._shot.display
        alpha_level = self._get_uniform_level(sample_image[display.slices][..., alpha_index])
        if alpha_level is None:
            return alpha_index
        cached_clip = DiskCachedClip(self._image_clip, canvas)
        for frame in self._shot.frames:
            image = cached_clip.read_window(frame, canvas)[display.slices]
            if self._get_uniform_level(image[..., alpha_index]) != alpha_level or not (
                alpha_level or _is_mostly_binary(image[..., 0])
            ):
                return alpha_index
        self._image_clip = cached_clip
        return 0

    def _get_uniform_level(self, alpha: Mask) -> int | None:
        """Return 1 if `alpha` is solid, 0 if it is empty, else None. Float noise is ignored."""
        tolerance = NOISE.max_float_noise * (alpha.dtype.kind == "f" and not self._is_legacy)
        if (alpha >= get_white_level(alpha) - tolerance).all():
            return 1
        return None if self._is_legacy or (alpha > tolerance).any() else 0


def _is_mostly_binary(channel: Mask) -> bool:
    distance_from_grey = np.abs(convert_to_float(channel) - 0.5)
    is_grey = distance_from_grey < 0.5 - NOISE.max_black_level
    return bool(is_grey.mean() < 0.5)


def _is_faint_integer(matte: Mask) -> bool:
    return matte.dtype.kind == "u" and matte.max() <= NOISE.max_black_level * get_white_level(matte)
