"""Find the parts of a scene that move rigidly across its background, and their outlines.

A part starts as a patch that the background's motion does not explain. Tracking it aligns the
views; the pixels on which they then agree, but would not as background, are its support; a larger
support gives a better track. The support extends into the hole, since other views show it there.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.cl_kernels.ops import stack
from cleanplate.cl_kernels.ops.stack import Array, Template
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask, select_components
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.motion.affine_track import Track, start_track, update_track
from cleanplate.engine.motion.view_stack import ViewStack
from cleanplate.engine.motion.warp import Homography


@dataclass(frozen=True)
class PartParameters:
    """Lengths and areas are on the lattice of every second working pixel, unless stated."""

    max_seeds: int = 8  # on one frame
    seed_radius: int = 12
    seed_distance: int = 16  # from the hole, beyond which a seed's score falls
    noise_mismatch: float = 0.25  # subtracted from the background's mismatch
    min_seed_score: float = 0.08
    seed_points: int = 128
    template_points: int = 300
    edge_gradient: float = 30.0  # the central difference at which a point's weight is halved
    growth_rounds: int = 4
    growth_radius: int = 32
    transfer_radius: int = 8  # the same, when a part is moved to another frame
    link_radius: int = 9  # half of the gap that a support may bridge
    min_area: int = 20
    own_weight: float = 1.2  # of the mismatch under the part's motion, against the background's
    colour_tolerance: float = 12.0  # tone-mapped; of the filter that spreads the evidence
    evidence_floor: float = 0.06  # added to the sum of both mismatches
    evidence_bias: float = 0.15
    min_evidence: float = 0.1  # of the support
    alpha_gain: float = 3.0
    gap_radius: int = 4  # working pixels; narrower gaps in the outline are closed
    edge_width: int = 2  # working pixels added to it: an edge matches under neither motion
    max_evidence_gain: float = 0.8  # by both, so that definite background stays background
    max_transfers: int = 10  # that are tried on one frame
    max_overlap: float = 0.7  # with better parts, in the hole
    min_confirmed_pixels: int = 30  # working pixels of the support that the target confirms...
    min_confirmed_fraction: float = 0.6  # ...as a fraction of those that it shows
    outline_margin: int = 40  # working pixels around the hole in which the outline is computed


PARAMETERS = PartParameters()
LATTICE_STEP = 2
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Part(NamedTuple):
    """A rigid part in the coordinates of one stack."""

    template: Template
    support: Mask  # bool, on the lattice
    track: Track
    score: float  # the sum of the evidence
    mismatch: float  # the mean over the support; what is in front is never occluded, so it is low


class AnchoredPart(NamedTuple):
    """A part, with what is needed to move it to another stack."""

    part: Part
    frame: int
    times: Array
    origin: tuple[int, int]  # of its stack's window


class RigidLayer(NamedTuple):
    """A part of the target frame, ready to be sampled."""

    warps: Homography  # (views, 3, 3), in stabilised coordinates
    qualities: Array  # of each view, from 0 to 1
    is_located: Array  # bool: whether `warps` is at least approximately right in each view
    alpha: Image  # over the stack's window


def discover_parts(views: ViewStack) -> list[AnchoredPart]:
    """Return the parts that grow from the unexplained pixels around the hole of the target."""
    hole, target = _subsample_image(views.hole), _subsample_image(views.target)
    proximity: Image = np.clip(2 - compute_distance_map(hole) / PARAMETERS.seed_distance, 0, 1)
    active: Mask = (target[..., 3] > 0) & (proximity > 0)
    colours, sums = stack.measure_consistency(
        views.following_background,
        views.create_identity_warps(),
        np.ones(len(views.times)),
        (0, 0, LATTICE_STEP, 0),
        active,
    )
    colours[..., :3] = target[..., :3]
    mismatch: Image = sums[..., 2] / (sums[..., 3] + np.float32(0.1))
    unexplained: Image = np.maximum(mismatch - PARAMETERS.noise_mismatch, 0)
    parts, lattice = [], _get_lattice(views)
    for _ in range(PARAMETERS.max_seeds):
        scores: Image = cv2.blur(cv2.blur(unexplained, (5, 5)), (7, 7)) * proximity
        _, score, _, centre = cv2.minMaxLoc(scores)
        if score < PARAMETERS.min_seed_score:
            break
        disc = cv2.circle(np.zeros_like(scores), centre, PARAMETERS.seed_radius, (1,), cv2.FILLED)
        weights: Image = _add_rim(unexplained) * disc * active
        unexplained = unexplained * (1 - disc)
        template = _sample_template(colours, weights, lattice, PARAMETERS.seed_points)
        if template and (part := _grow_part(views, template, weights > 0)):
            unexplained = unexplained * ~_dilate_square(part.support, 3)
            parts.append(AnchoredPart(part, views.frame, views.times, views.window[:2]))
    return parts


def transfer_parts(views: ViewStack, parts: Iterable[AnchoredPart]) -> list[RigidLayer]:
    """Return, from back to front, those of `parts` that enter the hole and match the target."""

    def compute_priority(anchored: AnchoredPart) -> float:
        return anchored.part.score / (8 + abs(anchored.frame - views.frame))

    hole, layers = _dilate_square(_subsample_image(views.hole), 4), []
    unclaimed, attempt_count = hole.copy(), 0
    for anchored in sorted(parts, key=compute_priority, reverse=True):
        if (warps := _convert_warps(views, anchored)) is None:
            continue
        support = _warp_support(views, anchored.part.support, warps[0])
        area, new_area = np.count_nonzero(support & hole), np.count_nonzero(support & unclaimed)
        if new_area < max(8, (1 - PARAMETERS.max_overlap) * area):
            continue
        if (attempt_count := attempt_count + 1) > PARAMETERS.max_transfers:
            break
        moved = _retrack_part(views, anchored.part, warps)
        part = _expand_support(views, moved.support, moved.track, PARAMETERS.transfer_radius)
        if part and (layer := _create_layer(views, part)):
            unclaimed &= ~_dilate_square(part.support, 2)
            layers.append((part.mismatch, layer))
    return [layer for _, layer in sorted(layers, key=lambda entry: -entry[0])]


def _grow_part(views: ViewStack, template: Template, support: Mask) -> Part | None:
    """Return the part that contains `template`, or None if it has no coherent support."""
    track, part = start_track(views, template), None
    for index in range(PARAMETERS.growth_rounds):
        if not (part := _expand_support(views, support, track, PARAMETERS.growth_radius)):
            break
        gain = np.count_nonzero(part.support & ~_dilate_square(support, 2))
        if index and 10 * gain < np.count_nonzero(support):
            break
        support, track = part.support, part.track
    return part


def _expand_support(views: ViewStack, support: Mask, track: Track, radius: int) -> Part | None:
    """Return the part whose support is linked to `support` within `radius`, tracked again."""
    if np.count_nonzero(track.qualities) < 3 or not support.any():
        return None
    lattice = _get_lattice(views)
    window = Window.from_mask(support).expand_window(radius) & lattice
    support = np.ascontiguousarray(support[window.slices])
    # The target is left out, so that a support may grow where the target's own warp is still wrong.
    layout = window.x * LATTICE_STEP, window.y * LATTICE_STEP, LATTICE_STEP, 1
    active = _dilate_square(support, radius)
    colours, evidence, mismatch = _measure_evidence(views, track, layout, active, (1, 2))
    core: Mask = evidence > PARAMETERS.min_evidence
    core &= cv2.blur(core.astype(np.float32), (3, 3)) > 0.3
    core &= select_components(_dilate_square(core, PARAMETERS.link_radius), support & core, 4)
    if np.count_nonzero(core) < PARAMETERS.min_area:
        return None
    weights = _add_rim(_close_gaps(core * np.minimum(evidence, 0.3), 3))
    if not (template := _sample_template(colours, weights, window, PARAMETERS.template_points)):
        return None
    statistics = float(evidence[core].sum()), float(mismatch[core].mean())
    part = Part(template, crop_or_pad(core, window, lattice), track, *statistics)
    return _retrack_part(views, part, track.warps)


def _retrack_part(views: ViewStack, part: Part, warps: Homography) -> Part:
    """Return `part`, tracked from `warps` and moved to the position at which the target has it."""
    track = update_track(views, part.template, warps)
    to_target = track.warps[0]
    points = cv2.transform(part.template.points[None], to_target[:2])[0]
    return part._replace(
        template=part.template._replace(points=points),
        support=_warp_support(views, part.support, to_target),
        track=track._replace(warps=track.warps @ np.linalg.inv(to_target)),
    )


def _convert_warps(views: ViewStack, anchored: AnchoredPart) -> Homography | None:
    """Return the warps from the coordinates of `anchored` to the views, if it reaches the target.

    Views in which it was not tracked are interpolated.
    """
    track, frames = anchored.part.track, views.frame + views.times
    order = np.flatnonzero(track.qualities)
    order = order[np.argsort(anchored.times[order])]
    tracked: Array = anchored.frame + anchored.times[order]
    if anchored.frame not in frames or not tracked[0] - 1 <= views.frame <= tracked[-1] + 1:
        return None
    entries: Array = track.warps[order].reshape(-1, 9).T
    warps = np.stack([np.interp(frames, tracked, each) for each in entries], 1).reshape(-1, 3, 3)
    to_anchor_frame = np.array([[1, 0, anchored.origin[0]], [0, 1, anchored.origin[1]], [0, 0, 1]])
    change = np.linalg.solve(
        views.to_frames[frames.tolist().index(anchored.frame)], to_anchor_frame
    )
    points = anchored.part.template.points
    homogeneous: Array = np.c_[points, np.ones(len(points))]
    mapped: Array = change @ warps @ homogeneous.T
    warps[:, :2] = (mapped[:, :2] / mapped[:, 2:]) @ np.linalg.pinv(homogeneous).T
    return warps if np.linalg.det(warps).min() > 0.1 else None


def _create_layer(views: ViewStack, part: Part) -> RigidLayer | None:
    """Return `part` with its outline at the working scale, or None if the target contradicts it."""
    support, active = (
        cv2.resize(mask.view(np.uint8), views.bounds[2:], interpolation=cv2.INTER_NEAREST) > 0
        for mask in (part.support, _dilate_square(part.support, PARAMETERS.gap_radius))
    )
    surroundings = Window.from_mask(views.hole).expand_window(PARAMETERS.outline_margin)
    if (window := Window.from_mask(active) & surroundings).is_empty:
        return None
    layout, track = (window.x, window.y, 1, 0), part.track
    colours, evidence, _ = _measure_evidence(views, track, layout, active[window.slices], (1, 3))
    visible: Mask = support & (views.target[..., 3] > 0)
    confirmed: Mask = evidence[visible[window.slices]] > 0
    required_count = PARAMETERS.min_confirmed_fraction * len(confirmed)
    if np.count_nonzero(confirmed) < max(required_count, PARAMETERS.min_confirmed_pixels):
        return None
    closed = dilate_mask(_close_gaps(evidence, PARAMETERS.gap_radius), PARAMETERS.edge_width)
    closed = np.minimum(closed, evidence + PARAMETERS.max_evidence_gain)
    alpha: Image = np.clip(0.5 + PARAMETERS.alpha_gain * closed, 0, 1) * (colours[..., 3] > 0)
    alpha = crop_or_pad(alpha, window, views.bounds)
    is_located: Array = (track.qualities > 0) | (track.visibilities < 0.3)
    return RigidLayer(track.warps, track.qualities, is_located, alpha)


def _measure_evidence(
    views: ViewStack,
    track: Track,
    layout: tuple[int, int, int, int],
    active: Mask,
    filter_steps: tuple[int, ...],
) -> tuple[Image, Image, Image]:
    """Return the colour, the evidence (about -1 to 1) and the mismatch of the `active` pixels.

    A flat area matches under any motion, so it takes the evidence of the edges of its colour.
    """
    colours, sums = stack.measure_consistency(
        views.following_camera, track.warps, track.qualities, layout, active
    )
    own_sum, own_weight, rear_sum, rear_weight = cv2.split(sums)
    confidence: Image = np.minimum(own_weight, rear_weight)
    confidence = confidence / (confidence + np.float32(0.2))
    mismatch: Image = own_sum / np.maximum(own_weight, np.float32(1e-6))
    rear: Image = confidence * rear_sum / np.maximum(rear_weight, np.float32(1e-6))
    own: Image = confidence * mismatch * np.float32(PARAMETERS.own_weight)
    terms, tolerance = cv2.merge([rear - own, rear + own]), PARAMETERS.colour_tolerance
    terms = stack.filter_by_colour(views.device, colours, terms, filter_steps, tolerance)
    evidence: Image = terms[..., 0] / (terms[..., 1] + PARAMETERS.evidence_floor)
    return colours, (evidence - PARAMETERS.evidence_bias) * (colours[..., 3] > 0), mismatch


def _sample_template(colours: Image, weights: Image, window: Window, count: int) -> Template | None:
    """Return `count` lattice points of `window`, drawn by `weights` and by their leverage.

    Edges of a rare orientation are favoured: the few across a pole fix its position along itself.
    """
    valid: Mask = (colours[..., 3] > 0).view(np.uint8)
    weights = (weights * cv2.erode(valid, np.ones((3, 3), np.uint8))).ravel()
    indices = np.flatnonzero(weights > 0)
    if not len(indices):
        return None
    x_gradient, y_gradient = (
        cv2.Sobel(colours, -1, x, 1 - x, ksize=1).reshape(-1, 4)[indices, :3] for x in (1, 0)
    )
    pairs = (x_gradient, x_gradient), (x_gradient, y_gradient), (y_gradient, y_gradient)
    tensors: Array = np.stack([np.einsum("nc,nc->n", *pair) for pair in pairs])
    tensors /= tensors[0] + tensors[2] + 3 * PARAMETERS.edge_gradient**2
    weights = weights[indices]
    xx, xy, yy = (tensors @ weights).tolist()
    trace = xx + yy + 1e-9
    adjugate = np.array([yy + trace / 20, -2 * xy, xx + trace / 20])
    totals = np.cumsum(weights * (adjugate @ tensors + trace / 50))
    indices = indices[np.searchsorted(totals, np.arange(count) * _GOLDEN_RATIO % 1 * totals[-1])]
    y, x = np.divmod(indices, window.width)
    points: Array = LATTICE_STEP * np.stack([x + window.x, y + window.y], axis=1)
    return Template(points.astype(np.float32), colours.reshape(-1, 4)[indices])


def _get_lattice(views: ViewStack) -> Window:
    return Window(*(length // LATTICE_STEP for length in views.bounds))


def _subsample_image(image: Image) -> Image:
    return np.ascontiguousarray(image[::LATTICE_STEP, ::LATTICE_STEP])


def _warp_support(views: ViewStack, support: Mask, warp: Homography) -> Mask:
    matrix, size = warp[:2] / [1, 1, LATTICE_STEP], _get_lattice(views)[2:]
    return cv2.warpAffine(support.view(np.uint8), matrix, size, flags=cv2.INTER_NEAREST) > 0


def _dilate_square(mask: Mask, radius: int) -> Mask:
    """Return `mask` (bool) dilated by a square, which is much faster than a large disc."""
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def _close_gaps(values: Image, radius: int) -> Image:
    return cv2.morphologyEx(values, cv2.MORPH_CLOSE, np.ones((2 * radius + 1,) * 2, np.uint8))


def _add_rim(weights: Image) -> Image:
    """Return `weights` with a weaker rim around them, which holds the outer half of each edge."""
    return cv2.max(weights, 0.3 * cv2.dilate(weights, np.ones((3, 3), np.uint8)))
