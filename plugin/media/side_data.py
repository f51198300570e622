"""Find the side data of a plate that a conversion to another format would lose."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Mask
from cleanplate.plugin.media.clips import AlphaConvention, Plate
from cleanplate.plugin.media.encoding import FORMATS, Encoding

if TYPE_CHECKING:
    from cleanplate.plugin.media.movie import Movie

COVER_ART_NOTE = "The plate's cover art cannot be copied"
BT709_CHROMATICITIES = 0.64, 0.33, 0.3, 0.6, 0.15, 0.06, 0.3127, 0.329


@dataclass(frozen=True)
class RangeParameters:
    """How far beyond 0 to 1 a movie's values must lie to be content, not codec error."""

    luma_tolerance: float = 0.005
    lossy_luma_tolerance: float = 0.02  # over an area of 3x3 pixels, which ringing does not fill
    colour_tolerance: float = 0.12  # in R, G or B, over an area of 3x3 of the tested pixels
    colour_step_pixels: int = 4  # a multiple of every chroma step


RANGE = RangeParameters()


def check_conversion(plate: Plate, encoding: Encoding) -> None:
    """Raise CleanplateError if layers, overscan or a colour description would be lost unasked."""
    source, output_format = plate.source, encoding.format
    if encoding.permits_loss or source.format_name == output_format.name:
        return
    plate_suffix = plate.get_path(plate.shot.frames[0]).suffix.lower()
    if source.has_other_channels and plate_suffix in FORMATS:  # a PSD is read as its composite
        raise encoding.create_loss_error("other layers", plate_suffix)
    if plate.shot.canvas != plate.shot.display:
        raise encoding.create_loss_error("overscan")
    holds_tags = output_format.is_movie or output_format.name in ("png", "openexr")
    if not (source.colour_tags.is_standard or holds_tags):
        raise encoding.create_loss_error("HDR or wide-gamut colour tags", ".exr, .png or .mov")
    if source.has_custom_profile and output_format.name not in ("png", "tiff"):
        raise encoding.create_loss_error("ICC profile", ".png or .tif")
    if source.chromaticities and not np.allclose(
        source.chromaticities, BT709_CHROMATICITIES, atol=1e-3
    ):
        raise encoding.create_loss_error("chromaticities")


def list_sequence_losses(movie: "Movie", frames: range) -> list[str]:
    """Return the properties of `frames` of `movie` that no image sequence can store."""
    properties = {
        "variable frame times": movie.has_variable_rate(frames),
        "field order": bool(movie.field_order),
        "other video tracks": len(movie.video_streams) > 1,
        "chapters": bool(movie.container.chapters()),
    }
    return [name for name, is_present in properties.items() if is_present]


def find_out_of_range_pixels(movie: "Movie", frame: int) -> Mask:
    """Return where `frame` has super-whites, sub-blacks or colours far outside RGB's range.

    The result is bool (height, width), upright. Other values beyond 0 to 1 are codec error or
    chroma subsampling, which every player clips. Writers and the report both apply this rule.
    """
    planar, is_lossy = movie.planar_format, bool(movie.colour_ringing)
    if planar.family != "yuv" and planar.is_full_range:
        return np.zeros(movie.size[::-1], bool)
    black_code, span = planar.get_code_range(0)
    margin = span * (RANGE.lossy_luma_tolerance if is_lossy else RANGE.luma_tolerance)
    planes, step = movie.read_planes(frame), RANGE.colour_step_pixels
    mask = (planes[0] < round(black_code - margin)) | (
        planes[0] > round(black_code + span + margin)
    )
    mask = _select_areas(mask) if is_lossy else mask
    samples = [
        plane[:: step // planar.get_step(index)[1], :: step // planar.get_step(index)[0]]
        for index, plane in enumerate(planes)
    ]
    image = replace(planar, subsampling="444").decode_planes(samples)
    outside = (image < -RANGE.colour_tolerance) | (image > 1 + RANGE.colour_tolerance)
    if (areas := _select_areas(np.asarray(outside.any(axis=2)))).any():
        mask |= areas.repeat(step, 0).repeat(step, 1)[: mask.shape[0], : mask.shape[1]]
    return movie.orientation.make_upright(mask)


def check_unpremultiplication(plate: Plate, encoding: Encoding, output: AlphaConvention) -> None:
    """Raise CleanplateError if dividing the plate's colour by its alpha would clip it unasked.

    Call it after `plate.match_solve`, since an alpha that was the matte is not divided out.
    """
    source = plate.source
    is_divided = source.has_alpha and output.has_straight_alpha and not source.has_straight_alpha
    if not is_divided or encoding.permits_loss or plate.needs_opaque_alpha(output.format_name):
        return
    for frame in plate.shot.frames:
        image = source.read_frame(frame)
        colour, alpha = image[..., :-1], image[..., -1:]
        if ((colour > alpha) & (alpha > 0)).any():
            raise encoding.create_loss_error(
                f"premultiplied colour above its alpha, and would clip it (frame {frame})",
                ".exr or .tif",
            )


def _select_areas(mask: Mask) -> Mask:
    """Return the pixels of the bool `mask` that lie in a solid square of 3x3."""
    if not mask.any():
        return mask
    opened: Mask = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    return opened.view(bool)
