"""EffectNet's input and output tensors, shared by training and inference."""

from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

SIDE_STEP_PIXELS = 16  # the sides of an input are multiples of this
FEATURE_COUNT, MASK_FEATURE = 32, 4
DARKENING_FEATURE = 11  # the signed log ratio to the second brightest reference
DIFFERENCE_FEATURE = 17  # the mean absolute log ratio, chroma included
CERTAIN_FEATURE = 18  # the mean darkening that a misalignment of one pixel would not explain
FEATURE_SCALE = 40  # int8 steps to a unit of a feature
LOG_TABLE = np.log(np.arange(256, dtype=np.float32) + 8)  # the offset limits noise in the blacks
FAINT_RATIO = 0.03  # the log ratio below which differences are encoded linearly
RATIO_GAIN = 0.7
MAX_DENSITY = 0.5
Planes = NDArray[Any]  # float32
# The fourth channel of a reference image.
MISSING, OCCLUDED, VISIBLE = 0, 128, 255


class Output(IntEnum):
    """The planes of the network's logits."""

    SHADOW = 0
    REFLECTION = 1
    REMAINDER = 2  # parts of the object that its mask misses
    SOFTNESS = 3  # within a shadow: it is smooth and light enough to relight
    FOREIGN = 4  # the shadow or reflection of something else that moves
    DENSITY = 5  # the brightness that the shadow takes in sRGB, as a fraction of MAX_DENSITY


def measure_object_size(width: float, height: float) -> float:
    """Return the length, in pixels, to which the effects of an object's box are proportional."""
    return max(height, 0.6 * width)


def build_features(
    image: NDArray[np.uint8], mask: NDArray[np.bool_], references: NDArray[np.uint8]
) -> NDArray[np.int8]:
    """Return the network's input, (height, width, FEATURE_COUNT).

    `image` is sRGB (height, width, 3), and `mask` the object on it, which is not empty.
    `references` (count, height, width, 4) are other frames aligned on the ground, nearest in time
    first, each with MISSING, OCCLUDED or VISIBLE in its fourth channel.
    """
    target = _convert_to_opponent(image)
    planes = [*_describe_target(target, mask), *_compare_references(target, mask, references)]
    return np.asarray(np.rint(FEATURE_SCALE * cv2.merge(planes)).clip(-127, 127), np.int8)


def decode_ratio(features: NDArray[np.int8], index: int) -> Planes:
    """Return the log ratio (height, width) that the feature at `index` encodes."""
    encoded = features[..., index] / np.float32(RATIO_GAIN * FEATURE_SCALE)
    return np.asarray(FAINT_RATIO * np.sinh(encoded))


def _convert_to_opponent(image: NDArray[Any]) -> Planes:
    """Return (..., 3, height, width): log luminance, and the log ratios red/green, blue/green."""
    red, green, blue = (LOG_TABLE.take(image[..., index]) for index in range(3))
    return np.stack([(red + 2 * green + blue) / 4, red - green, blue - green], axis=-3)


def _describe_target(target: Planes, mask: NDArray[np.bool_]) -> list[Planes]:
    """Return the frame's colour, the object and its mirror image, and positions relative to it."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    rows, columns = np.indices(mask.shape, np.float32)
    distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
    offsets = np.abs(columns - left - (width - 1) / 2), rows - top - height, 2 * distance
    size = 1.5 * measure_object_size(width, height)
    contrast = 2 * (target[0] - cv2.blur(target[0], (41, 21)))
    mirror = np.array([[1, 0, 0], [0, -1, 2 * (top + height) - 1]], np.float32)
    coverage = mask.astype(np.float32)
    brightness = 2 * (target[0] - 4.6)
    return [
        brightness,
        contrast,
        *(3 * (plane - plane.mean()) for plane in target[1:]),
        2 * coverage,
        cv2.warpAffine(2 * coverage, mirror, mask.shape[::-1]),
        cv2.warpAffine(brightness * coverage, mirror, mask.shape[::-1]),
        *np.tanh(np.stack(offsets) / size) * 2,
    ]


def _compare_references(
    target: Planes, mask: NDArray[np.bool_], references: NDArray[np.uint8]
) -> list[Planes]:
    """Return statistics, over the references, of the frame's log ratio to each."""
    is_visible = references[..., 3] == VISIBLE
    others = _convert_to_opponent(references)
    for other, is_shared in zip(others, (is_visible & ~mask)[:, ::3, ::3], strict=True):
        if is_shared.any():  # exposure and white balance drift
            sparse = target[:, ::3, ::3] - other[:, ::3, ::3]
            other += np.median(sparse[:, is_shared], axis=1)[:, None, None]
    counts = is_visible.sum(axis=0)
    weights = is_visible / np.maximum(counts, 1).astype(np.float32)

    def average_references(values: Planes) -> Planes:
        return np.asarray(np.einsum("kij,kij->ij", values, weights))

    luminance, red, blue = np.moveaxis(target - others, 1, 0)
    ordered = np.sort(np.where(is_visible, luminance, np.float32(9)), axis=0)
    last = np.maximum(counts - 1, 0)
    ranks = np.stack([0 * last, np.minimum(last, 1), last // 2, last])
    quantiles = np.take_along_axis(ordered, ranks, axis=0) * (counts > 0)
    errors = np.abs(luminance) + (np.abs(red) + np.abs(blue)) / 2
    # A difference that a shift of one pixel would explain is misalignment.
    lowest, highest = (_reduce_neighbours(each, others[:, 0]) for each in (np.minimum, np.maximum))
    ratios = [
        *quantiles,
        average_references(red),
        average_references(blue),
        np.where(is_visible, errors, 9).min(axis=0) * (counts > 0),
        average_references(errors),
        average_references(np.minimum(target[0] - lowest, 0)),
        average_references(np.maximum(target[0] - highest, 0)),
        (errors[:2] * is_visible[:2]).mean(axis=0),
    ]
    *relative_ratios, agreement, support = _follow_object(
        target[0], mask, others[:, 0], references[..., 3], target[0] - quantiles[1:3]
    )
    ratios += relative_ratios
    return [
        *(RATIO_GAIN * np.arcsinh(ratio / FAINT_RATIO) for ratio in ratios),
        counts.astype(np.float32) / 4,
        3 * (references[..., 3] == OCCLUDED).mean(axis=0, dtype=np.float32),
        2 * _correlate_detail(target[0], target[0] - quantiles[2]) * (counts > 0),
        2 * agreement,
        support / 4,
    ]


def _reduce_neighbours(operation: np.ufunc, planes: Planes) -> Planes:
    """Return `operation` over each 3 x 3 neighbourhood of `planes` (count, height, width)."""
    padded = np.pad(planes, ((0, 0), (1, 1), (1, 1)), "edge")
    rows = operation(operation(padded[:, :-2], padded[:, 2:]), padded[:, 1:-1])
    return np.asarray(operation(operation(rows[..., :-2], rows[..., 2:]), rows[..., 1:-1]))


def _follow_object(
    target: Planes, mask: NDArray[np.bool_], others: Planes, states: Planes, backgrounds: Planes
) -> list[Planes]:
    """Return statistics over `others`, each shifted so that its object lies on `mask`.

    Effects move with the object, so they survive these means while waves and passers-by do not.
    All planes but `states` are log luminance. `backgrounds` are a bright and a median estimate.
    The last two results are the fraction of frames with the object on a pixel, and the number of
    frames that show the pixel.
    """
    own, shape = cv2.moments(mask.view(np.uint8)), np.array(mask.shape)
    totals, nearest = np.zeros((6, *shape), np.float32), np.zeros_like(target)
    occluded, frame_count = np.zeros_like(target), 0
    for other, state in zip(others, states, strict=True):
        moments = cv2.moments((state == OCCLUDED).view(np.uint8))
        if not 0.5 * own["m00"] < moments["m00"] < 2 * own["m00"]:
            continue
        offset = [round(own[m] / own["m00"] - moments[m] / moments["m00"]) for m in ("m01", "m10")]
        there, here = (
            tuple(map(slice, np.maximum(shift, 0), shape + np.minimum(shift, 0)))
            for shift in (np.negative(offset), np.array(offset))
        )
        shifted, is_visible = other[there], state[there] == VISIBLE
        darkening, change = shifted - backgrounds[:, *there]
        difference = shifted - target[here]
        terms = darkening, change, np.abs(change), difference, np.abs(difference), 1
        for total, term in zip(totals, terms, strict=True):
            total[here] += term * is_visible
        if frame_count == 0:
            nearest[here] = np.abs(difference) * is_visible
        occluded[here] += state[there] == OCCLUDED
        frame_count += 1
    counts = totals[5]
    return [*(totals[:5] / np.maximum(counts, 1)), nearest, occluded / max(frame_count, 1), counts]


def _correlate_detail(first: Planes, second: Planes) -> Planes:
    """Return the local correlation of two images' finest detail. A shadow keeps it near 1."""
    first, second = (image - cv2.blur(image, (3, 3)) for image in (first, second))
    power = cv2.blur(first * first + second * second, (5, 5))
    return np.asarray(2 * cv2.blur(first * second, (5, 5)) / (power + 1e-4))
