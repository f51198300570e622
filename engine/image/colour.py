"""Convert a plate to the 8-bit sRGB images that the models were trained on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, convert_to_float
from cleanplate.errors import CleanplateError

# The second is the config that OpenFX 1.5 takes its names from; the first has dropped some.
BUILTIN_CONFIGS = "ocio://studio-config-latest", "ocio://studio-config-v2.1.0_aces-v1.3_ocio-v2.3"
# Each basic colour space of OpenFX names only an encoding, so a typical space stands for it.
OFX_BASIC_COLORSPACES = {
    "ofx_display_hdr": "rec2100_pq_display",
    "ofx_display_sdr": "srgb_display",
    "ofx_raw": "Raw",
    "ofx_scene_linear": "lin_rec709_srgb",
    "ofx_scene_log": "ACEScct",
}
LINEAR_COLORSPACE = "Linear Rec.709 (sRGB)"
SRGB_LINEAR_THRESHOLD = 0.0031308  # the sRGB curve is linear below this value


@dataclass(frozen=True)
class ExposureParameters:
    """How scene-linear values are fitted into the range of a display."""

    max_linear_value: float = 1e6
    highlight_percentile: float = 90  # of each pixel's largest channel
    highlight_range: tuple[float, float] = 0.15, 1.2  # exposure brings that percentile into this
    shoulder_start: float = 0.8  # larger values are compressed towards 1


EXPOSURE = ExposureParameters()


class DisplayTransform:
    """The conversion from `colorspace`, an OpenColorIO or OpenFX name, to 8-bit sRGB.

    If `colorspace` is empty, integer pixels are taken as sRGB and float pixels as linear.
    """

    def __init__(self, colorspace: str) -> None:
        self._processor = _create_linear_processor(colorspace) if colorspace else None
        self._is_named = bool(colorspace)

    @property
    def identity(self) -> str:
        """A cache key for the transform, independent of the name that a config gives it."""
        return str(self._processor.getCacheID()) if self._processor else f"named={self._is_named}"

    def is_display_referred(self, image: Image) -> bool:
        """Return whether `image`, in the plate's own dtype, is already encoded for a display."""
        return self._processor is None and (self._is_named or image.dtype.kind == "u")

    def __call__(self, image: Image, is_display_referred: bool) -> Image:
        """Return uint8 sRGB (height, width, 3) for a finite RGB `image`.

        `is_display_referred` is that method's result for the plate, since `image` may be a
        float copy of an integer plate.
        """
        if is_display_referred and image.dtype == np.uint8:
            return image
        values = convert_to_float(image)
        if not is_display_referred:
            values = _encode_srgb(_fit_exposure(self._decode_to_linear(values)))
        scaled: Image = np.clip(values, 0, 1) * 255 + 0.5
        return scaled.astype(np.uint8)

    def convert_to_srgb(self, pixels: Image, shape: Sequence[int] | None = None) -> Image:
        """Return plate `pixels` as uint8 sRGB, resized to `shape` (rows, columns) if given."""
        is_display_referred = self.is_display_referred(pixels)
        rgb = _select_rgb(pixels)
        if rgb.dtype.kind == "f":
            rgb = convert_to_float(rgb)
            if not np.isfinite(rgb).all():  # this test is several times as fast as the replacement
                rgb = np.nan_to_num(rgb, posinf=1, neginf=0)
        rows, columns = shape or rgb.shape[:2]
        if rows * columns < rgb.shape[0] * rgb.shape[1]:
            rgb = cv2.resize(rgb, (columns, rows), interpolation=cv2.INTER_AREA)
        srgb = self(np.ascontiguousarray(rgb), is_display_referred)
        if srgb.shape[:2] == (rows, columns):
            return srgb
        # Upsampling follows the display transform, because linear highlights would ring.
        return cv2.resize(srgb, (columns, rows), interpolation=cv2.INTER_CUBIC)

    def fix_exposure(self, reference: Image) -> Callable[[Image], Image]:
        """Return a function from plate pixels to uint8 sRGB, with the exposure of `reference`."""
        if self.is_display_referred(reference):
            return self.convert_to_srgb
        sample = self._decode_to_linear(convert_to_float(_select_rgb(reference[::8, ::8])))
        gain = _measure_gain(sample)

        def convert_linear(linear: Image) -> Image:
            return self(_encode_srgb(_fit_exposure(linear, gain)), True)

        if self._processor is not None:
            decode = self._decode_to_linear
            return lambda pixels: convert_linear(decode(convert_to_float(_select_rgb(pixels))))
        halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
        table = convert_linear(self._decode_to_linear(halves))

        def look_up_pixels(pixels: Image) -> Image:
            with np.errstate(over="ignore"):
                rgb = _select_rgb(pixels)
                rgb = rgb if rgb.dtype == np.float16 else convert_to_float(rgb).astype(np.float16)
            return table.take(rgb.view(np.uint16))

        return look_up_pixels

    def _decode_to_linear(self, image: Image) -> Image:
        if self._processor is not None:
            image = image.copy()
            self._cpu_processor.applyRGB(image)
        finite: Image = image if np.isfinite(image).all() else np.nan_to_num(image)
        return finite.clip(0, EXPOSURE.max_linear_value)

    @cached_property
    def _cpu_processor(self) -> Any:
        assert self._processor is not None
        return self._processor.getDefaultCPUProcessor()


def _select_rgb(pixels: Image) -> Image:
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)


def _measure_gain(linear: Image) -> float:
    """Return the factor that brings the highlights of `linear` into the range of a display."""
    peaks: Image = linear[::4, ::4].max(axis=2)
    highlight = max(float(np.percentile(peaks, EXPOSURE.highlight_percentile)), 1e-6)
    return float(np.clip(highlight, *EXPOSURE.highlight_range) / highlight)


def _fit_exposure(linear: Image, gain: float | None = None) -> Image:
    """Scale `linear` and compress its highlights to below 1, in place, and return it."""
    linear *= np.float32(gain or _measure_gain(linear))
    excess: Image = np.maximum(linear - EXPOSURE.shoulder_start, 0)
    linear += excess / (1 + excess / (1 - EXPOSURE.shoulder_start)) - excess
    return linear


def _encode_srgb(linear: Image) -> Image:
    logarithm: Image = np.log(np.maximum(linear, SRGB_LINEAR_THRESHOLD))
    power: Image = np.exp(logarithm / 2.4)  # faster than np.power
    return np.where(linear < SRGB_LINEAR_THRESHOLD, 12.92 * linear, 1.055 * power - 0.055)


def _create_linear_processor(colorspace: str) -> Any:
    """Return OpenColorIO's processor to linear Rec.709, or None for SDR video and for data."""
    import PyOpenColorIO as ocio

    names = colorspace, OFX_BASIC_COLORSPACES.get(colorspace.lower())
    for config_path in filter(None, (os.environ.get("OCIO"), *BUILTIN_CONFIGS)):
        try:
            config = ocio.Config.CreateFromFile(config_path)
            name = next((name for name in names if name and config.getColorSpace(name)), None)
            if name is None:
                continue
            space = config.getColorSpace(name)
            if space.getEncoding() == "sdr-video" or space.isData():
                return None
            try:
                return ocio.Config.GetProcessorToBuiltinColorSpace(config, name, LINEAR_COLORSPACE)
            except ocio.Exception:  # no interchange role: the config's own linear is close enough
                return config.getProcessor(name, ocio.ROLE_SCENE_LINEAR)
        except (ocio.Exception, ocio.ExceptionMissingFile) as error:
            reason = str(error).splitlines()[0]
            raise CleanplateError(
                f"OpenColorIO cannot use {config_path} ({reason}): correct $OCIO"
            ) from None
    raise CleanplateError(
        f"OpenColorIO knows no colour space named {colorspace!r}: set colorspace to one from "
        "$OCIO, or to a name such as srgb_texture, lin_rec709, ACEScg, ACEScct or arri_logc4"
    )
