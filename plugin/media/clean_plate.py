"""A clean plate's alpha channel and its mask file, the same for every interface."""

from pathlib import Path

import numpy as np

from cleanplate.engine.image.arrays import Image, convert_to_float
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.pixels import convert_channel_count

MIN_OPAQUE_ALPHA = 0.999
MATCH_TOLERANCE = 0.05  # absolute and relative, between clean plate and plate values


def get_mask_path(paint_path: Path) -> Path:
    """Return the path of the mask beside a frame to paint: p.1001.exr gives p_mask.1001.exr."""
    name, separator, rest = paint_path.name.partition(".")
    return paint_path.with_name(f"{name}_mask{separator}{rest}")


def prepare_clean_plate(clean_image: Image, plate_image: Image, channel_count: int) -> Image:
    """Return `clean_image` as float32 with `channel_count` channels, NaN where it is transparent.

    Both images are (height, width, 1 to 4) and cover the whole canvas. `plate_image` is the
    clean plate's own frame, with its alpha if it has one, even if `channel_count` excludes it.

    The clean plate's alpha is transparency, unless it reproduces the plate's alpha channel (then
    it is image data) or is zero everywhere under non-zero colour (then it is unused).
    """
    clean = convert_to_float(clean_image)
    plate_has_alpha = plate_image.shape[2] in (2, 4)
    if clean.shape[2] in (2, 4):
        if plate_has_alpha and _reproduces_plate_alpha(clean, plate_image):
            return convert_channel_count(clean, channel_count)
        clean, alpha = clean[..., :-1], clean[..., -1:]
        if (alpha > 0).any() or not (clean > 0).any():
            if not (alpha > MIN_OPAQUE_ALPHA).any():
                raise CleanplateError(
                    "the clean plate has no opaque pixel: export it with alpha 1 where it is "
                    "painted, or without alpha"
                )
            clean = np.where(alpha > MIN_OPAQUE_ALPHA, clean, np.float32(np.nan))
    result = convert_channel_count(clean, channel_count)
    if channel_count in (2, 4):
        plate_alpha = convert_to_float(plate_image[..., -1])
        is_constant = plate_has_alpha and np.nanmin(plate_alpha) == np.nanmax(plate_alpha)
        fill_alpha = np.nanmax(plate_alpha) if is_constant else 1
        result[..., -1] = np.where(np.isnan(result[..., 0]), np.nan, fill_alpha)
    return result


def prepare_legacy_clean_plate(clean_image: Image, channel_count: int) -> Image:
    """Return a float32 clean plate file as release 0.1.0 read it, to match a solve that it saved.

    Its alpha was transparency only if the plate, which has `channel_count` channels, had none.
    """
    if clean_image.shape[2] in (2, 4) and channel_count in (1, 3):
        is_opaque = clean_image[..., -1:] > MIN_OPAQUE_ALPHA
        clean_image = np.where(is_opaque, clean_image, np.float32(np.nan))
    return convert_channel_count(clean_image, channel_count)


def _reproduces_plate_alpha(clean: Image, plate_image: Image) -> bool:
    """Return whether `clean` adds no coverage and mostly matches the plate where not opaque."""
    plate = convert_to_float(convert_channel_count(plate_image, clean.shape[2]))
    if ((clean[..., -1] > MIN_OPAQUE_ALPHA) & (plate[..., -1] == 0)).any():
        return False
    translucent = clean[..., -1] <= MIN_OPAQUE_ALPHA
    matches = np.isclose(clean[translucent], plate[translucent], MATCH_TOLERANCE, MATCH_TOLERANCE)
    return bool(2 * np.count_nonzero(matches.all(axis=1)) > len(matches))
