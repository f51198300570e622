"""Count the pixels outside the matte that a reader of the output sees differently from the plate.

This checks the writers, so it must not reuse their conversions: a value that they clip, or multiply
by the wrong alpha, would then be expected.
"""

import struct
from pathlib import Path

import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.plugin.media import exr_chunks
from cleanplate.plugin.media.base import Source
from cleanplate.plugin.media.pixels import convert_channel_count, find_changed_pixels

RELATIVE_ROUNDING = {"half": 2.0**-11, "float": 2.0**-22}  # float allows for float32 arithmetic
ABSOLUTE_TOLERANCE = 2e-7  # float32 arithmetic near 1, and half's subnormal numbers
LAYOUT_ATTRIBUTES = b"channels", b"compression", b"dataWindow", b"displayWindow", b"lineOrder"


def count_changed_outside(
    plate_image: Image,
    output_image: Image,
    hole: Mask,
    plate: Source,
    output: Source,
    alpha_is_matte: bool,
) -> int:
    """Return how many pixels differ by more than the output's rounding where `hole` is 0.

    The images are (height, width, channels), upright, as their sources decode them. If both have
    one pixel format, any bit counts. With `alpha_is_matte`, the plate's alpha is no transparency.
    """
    outside = _expand_to_chroma_blocks(hole, *output.chroma_step) == 0
    has_alpha = plate_image.shape[2] in (2, 4)
    if has_alpha:  # alpha that hides the whole scene is a matte, or unused
        alpha_is_matte = alpha_is_matte or not plate_image[..., -1][outside].any()
    plate_format = plate.depth, plate_image.dtype, plate_image.shape
    has_same_format = plate_format == (output.depth, output_image.dtype, output_image.shape)
    if has_same_format and (not has_alpha or plate.has_straight_alpha == output.has_straight_alpha):
        channels = np.s_[..., : -1 if alpha_is_matte and has_alpha else None]
        changed = find_changed_pixels(plate_image[channels], output_image[channels])
    else:
        changed = _compare_values(plate_image, output_image, plate, output, alpha_is_matte)
    return int(np.count_nonzero(changed & outside))


def find_rewritten_rows(plate_path: Path, output_path: Path) -> range | None:
    """Return the rows of the data window outside which two EXR files have the same bytes.

    Returns None unless both are scanline files of one part, whose chunks decode alike.
    """
    if {plate_path.suffix.lower(), output_path.suffix.lower()} != {".exr"}:
        return None
    (version, parts), (output_version, output_parts) = map(
        exr_chunks.read_file, (plate_path, output_path)
    )
    if version != output_version or version & (exr_chunks.TILED_FLAG | exr_chunks.MULTIPART_FLAG):
        return None
    plate, output = parts[0], output_parts[0]
    if len(plate.chunks) != len(output.chunks) or any(
        plate.attributes.get(name) != output.attributes.get(name) for name in LAYOUT_ATTRIBUTES
    ):
        return None
    _, top, _, bottom = struct.unpack("<4i", plate.attributes[b"dataWindow"][1])
    starts = [struct.unpack_from("<i", chunk)[0] - top for chunk in plate.chunks]
    pairs = enumerate(zip(plate.chunks, output.chunks, strict=True))
    indices = [index for index, (before, after) in pairs if bytes(before) != bytes(after)]
    starts.append(bottom + 1 - top)
    return range(starts[indices[0]], starts[indices[-1] + 1]) if indices else range(0)


def _compare_values(
    plate_image: Image, output_image: Image, plate: Source, output: Source, alpha_is_matte: bool
) -> Mask:
    """Return where the unclamped, premultiplied values differ. A missing alpha is 1."""
    has_alpha = not alpha_is_matte and bool({plate_image.shape[2], output_image.shape[2]} & {2, 4})
    expected, actual = (
        convert_to_float(convert_channel_count(image, 3 + has_alpha))
        for image in (plate_image, output_image)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        tolerance = _compute_rounding_error(actual, output)
        if has_alpha and plate.has_straight_alpha != output.has_straight_alpha:
            if plate.has_straight_alpha:
                expected = _premultiply_alpha(expected)
            else:  # the colour's error scales with alpha, and the alpha's with colour
                actual, tolerance = _premultiply_alpha(actual), 2 * tolerance
        elif output.has_straight_alpha and not plate.has_straight_alpha:
            # The plate shows its colour at any alpha, so the output must be opaque to match.
            rgba = convert_to_float(convert_channel_count(output_image, 4))
            actual = _premultiply_alpha(rgba)[..., :3]
        matches = (np.abs(actual - expected) <= tolerance) | (actual == expected)
    return np.asarray(~(matches | (np.isnan(actual) & np.isnan(expected))).all(axis=2))


def _compute_rounding_error(values: Image, output: Source) -> Image | float:
    """Return the largest error with which `output` stores the decoded `values`."""
    if output.depth in RELATIVE_ROUNDING:
        magnitudes = np.nan_to_num(np.abs(values), posinf=0)
        return np.asarray(magnitudes * RELATIVE_ROUNDING[output.depth] + ABSOLUTE_TOLERANCE)
    # YUV adds the errors of luma and chroma, and other depths are rounded through 16 bits.
    code_count = 0.5 if output.is_exact and output.depth in ("8", "16") else 2.0
    return code_count / ((1 << int(output.depth)) - 1) + ABSOLUTE_TOLERANCE


def _premultiply_alpha(image: Image) -> Image:
    return np.dstack([image[..., :3] * image[..., 3:], image[..., 3:]])


def _expand_to_chroma_blocks(hole: Mask, block_width: int, block_height: int) -> Mask:
    """Return `hole` with every pixel that shares a chroma sample with it."""
    if block_width == block_height == 1:
        return hole
    (height, width), (rows, columns) = hole.shape, np.nonzero(hole)
    blocks = np.zeros((height // block_height + 1, width // block_width + 1), np.uint8)
    blocks[rows // block_height, columns // block_width] = 1
    return blocks.repeat(block_height, 0).repeat(block_width, 1)[:height, :width]
