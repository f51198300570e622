"""Segment the object inside a loose region: a filled outline, a box or a rough mask."""

from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.crops import CELL_SIDE_PIXELS
from cleanplate.engine.segment.keyframes.prompted_crop import (
    Candidate,
    PromptedCrop,
    create_box_clicks,
    create_interior_clicks,
)
from cleanplate.engine.segment.keyframes.spread_object import segment_spread_object
from cleanplate.engine.segment.mask_ops import (
    Logits,
    compute_coverage,
    compute_distance,
    compute_iou,
    compute_mean_side,
    convert_to_logits,
    fill_holes,
    select_thick_parts,
)
from cleanplate.onnx_models.sam2.model import BACKGROUND_LABEL


class RegionPreset(NamedTuple):
    """The parameters that differ between convex and concave regions."""

    box_insets: tuple[float, ...]  # fractions of the mean side; each is one box prompt
    mask_score_weight: float
    min_part_score: float
    min_part_gain: float  # the least improvement of the fit for which a part is added


class OutlineParameters(NamedTuple):
    """Candidate scoring and part search. The margin is the median distance of outline and mask."""

    convex: RegionPreset = RegionPreset((0, 0.08, 0.16), 1.5, 0.8, 0.1)
    concave: RegionPreset = RegionPreset((0, 0.06), 0.7, 0.6, 0.004)
    min_convex_iou: float = 0.96  # of a region with its convex hull
    max_margin_fraction: float = 0.25  # of the square root of the region's area
    expected_box_fill: float = 0.85  # the object's side over that of a box drawn round it
    outside_penalty: float = 2  # times the fraction of a candidate outside the region
    outline_penalty: float = 0.2  # times the fraction of the outline that a candidate covers
    mask_prompt_penalty: float = 0.1  # SAM 2 overestimates the IoU after a mask prompt
    min_object_score: float = 0.35  # below this, superpixels replace SAM 2's mask
    min_superpixel_coverage: float = 0.8  # Le (2019, 3.3.1)
    min_superpixel_area: float = 0.05  # as a fraction of the region; below it the region is used
    weak_logit: float = -2.5  # cells above this that extend a mask towards its box are added
    min_extension_cells: int = 4
    max_extension_fraction: float = 0.25  # of the mask's area
    max_contact_fraction: float = 0.12  # of its perimeter; more is a blurred edge, not a part
    max_part_count: int = 6
    sufficient_convex_fit: float = 0.9
    detour_margins: float = 1.4  # outline cells farther from the mask indicate a missing part
    detour_radius_margins: float = 1.2  # a part lies this close to such cells
    part_clearance_margins: float = 0.7  # from a part's seed to both the mask and the outline
    seed_distance_weight: float = 0.3  # of the distance to the mask, against depth in the region
    min_part_enclosure: float = 0.93  # the fraction of a part inside the outline
    part_area_penalty: float = 0.1  # of parts with equal fit, the smaller is likelier


OUTLINE = OutlineParameters()


def segment_region(crop: PromptedCrop, region: Mask) -> tuple[Logits, bool]:
    """Return the logits of the object in `region`, and whether SAM 2 found an object there."""
    superpixel_logits = select_superpixels(crop.image, region)
    scorer, box = _RegionScorer(region), Window.from_mask(region)
    distance = compute_distance(region)
    outside = create_interior_clicks((distance > 1) & (distance < 5), 6, BACKGROUND_LABEL)
    inside = create_interior_clicks(region, 3)
    candidates = []
    for inset in scorer.preset.box_insets:
        corners = create_box_clicks(box, inset * compute_mean_side(box))
        for clicks in [], outside, inside, inside + outside:
            candidates += crop.predict_masks(corners + clicks)
    if not scorer.is_convex:
        for prompt in superpixel_logits / 3, max(candidates, key=scorer.score_candidate).logits:
            candidates += [
                Candidate(candidate.logits, candidate.predicted_iou - OUTLINE.mask_prompt_penalty)
                for candidate in crop.predict_masks(corners, prompt)
            ]
    best = max(candidates, key=scorer.score_candidate)
    logits = segment_spread_object(crop, region, candidates, best) if scorer.is_convex else None
    if logits is not None:
        return logits, True
    if scorer.score_candidate(best) < OUTLINE.min_object_score:
        is_usable = (superpixel_logits > 0).sum() > OUTLINE.min_superpixel_area * region.sum()
        return superpixel_logits if is_usable else convert_to_logits(region), False
    logits = _add_missing_parts(crop, scorer, best.logits)
    if scorer.is_convex:
        logits = _extend_towards_box(logits, region)
    return np.where(select_components(logits > 0, region), logits, -np.abs(logits)), True


def select_superpixels(image: Image, region: Mask) -> Logits:
    """Return logits, on the cells of `region`, of the superpixels of `image` that it encloses."""
    from skimage.segmentation import felzenszwalb

    zoom = 2 / CELL_SIDE_PIXELS
    reduced = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    labels = felzenszwalb(reduced, scale=150, sigma=0.5, min_size=12)
    inside_areas = np.bincount(labels.ravel(), region.repeat(2, axis=0).repeat(2, axis=1).ravel())
    is_enclosed = inside_areas >= OUTLINE.min_superpixel_coverage * np.bincount(labels.ravel())
    logits = convert_to_logits(is_enclosed[labels])
    return cv2.resize(logits, region.shape[::-1], interpolation=cv2.INTER_AREA)


class _RegionScorer:
    """Scores masks by how well they explain the shape of `region`."""

    def __init__(self, region: Mask) -> None:
        self.region, self.outline = region, region & (compute_distance(~region) < 1.5)
        # A box or an oval gives the object's extent, but not its shape.
        self.is_convex = compute_iou(region, _compute_hull(region)) > OUTLINE.min_convex_iou
        self.preset = OUTLINE.convex if self.is_convex else OUTLINE.concave
        self._max_margin = OUTLINE.max_margin_fraction * np.sqrt(np.count_nonzero(region))

    def estimate_margin(self, mask: Mask) -> float:
        """Return the median distance from the outline to `mask`, in cells."""
        distances = compute_distance(mask)[self.outline]
        return float(min(np.median(distances), self._max_margin)) if len(distances) else 0

    def compute_fit(self, mask: Mask) -> float:
        """Return, from 0 to 1, how closely the region resembles one drawn round `mask`."""
        if not mask.any():
            return 0
        if self.is_convex:
            inner, outer = Window.from_mask(mask), Window.from_mask(self.region)
            # An oval is larger than a box round the same object, to clear its corners.
            expected = OUTLINE.expected_box_fill * self.region[outer.slices].mean()
            return float(np.minimum(np.divide(inner[2:], outer[2:]) / expected, 1).prod())
        shapes = mask, _compute_hull(mask)
        dilated = (compute_distance(shape) <= self.estimate_margin(shape) for shape in shapes)
        return max(compute_iou(fill_holes(shape), self.region) for shape in dilated)

    def score_candidate(self, candidate: Candidate) -> float:
        """Return the fit, less penalties for a low mask score and for leaving the region."""
        return (
            self.compute_fit(candidate.mask & self.region)
            + self.preset.mask_score_weight * (candidate.mask_score - 1)
            - OUTLINE.outside_penalty * (1 - compute_coverage(self.region, candidate.mask))
            - OUTLINE.outline_penalty * compute_coverage(candidate.mask, self.outline)
        )


def _compute_hull(mask: Mask) -> Mask:
    """Return the convex hull of a non-empty boolean mask."""
    corners = cv2.convexHull(cv2.findNonZero(mask.view(np.uint8)))
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), corners, [1]) > 0


def _extend_towards_box(logits: Logits, region: Mask) -> Logits:
    """Return `logits` with the weak parts that explain why `region` extends beyond the mask."""
    mask = select_components(logits > 0, select_thick_parts(logits > 0))
    if not mask.any():
        return logits
    beyond = np.ones_like(mask)
    box = Window.from_mask(mask).expand_window(OUTLINE.min_extension_cells)
    beyond[(box & Window(0, 0, *mask.shape[::-1])).slices] = False
    weak = select_components(logits > OUTLINE.weak_logit, mask)
    distance = compute_distance(mask)
    parts = select_components(weak & (distance > 2), beyond)
    if compute_coverage(parts, (distance > 2) & (distance <= 3)) > OUTLINE.max_contact_fraction:
        return logits
    is_enclosed = compute_coverage(region, parts) > OUTLINE.min_part_enclosure
    if not is_enclosed or parts.sum() > OUTLINE.max_extension_fraction * mask.sum():
        return logits
    return np.where(compute_distance(parts) <= 2, logits - OUTLINE.weak_logit, logits)


def _add_missing_parts(crop: PromptedCrop, scorer: _RegionScorer, logits: Logits) -> Logits:
    """Return `logits` with adjoining parts, such as a racket, that the outline detours round."""
    depth, interior = compute_distance(~scorer.region), scorer.region & ~scorer.outline
    visited = np.zeros(logits.shape, bool)
    for _ in range(OUTLINE.max_part_count):
        mask = logits > 0
        margin, distance = scorer.estimate_margin(mask), compute_distance(mask)
        detours = scorer.outline & (distance > OUTLINE.detour_margins * margin + 1)
        near_detour = compute_distance(detours) < OUTLINE.detour_radius_margins * margin + 1
        clearance = OUTLINE.part_clearance_margins * margin
        unexplained = (distance > max(2, clearance)) & (depth > clearance) & ~visited
        unexplained = select_components(unexplained, near_detour)
        if np.count_nonzero(unexplained) < 3:
            break
        fit = scorer.compute_fit(mask)
        if scorer.is_convex and fit > OUTLINE.sufficient_convex_fit:
            break
        priority = np.where(unexplained, depth + OUTLINE.seed_distance_weight * distance, 0)
        seed = np.zeros_like(mask)
        seed.flat[priority.argmax()] = True
        component = select_components(unexplained, seed)
        clicks = create_interior_clicks(component, 3)
        box = Window.from_mask(component).expand_window(int(margin / 2))
        candidates = crop.predict_masks(clicks[:1]) + crop.predict_masks(create_box_clicks(box))
        candidates += crop.predict_masks(create_interior_clicks(mask, 3) + clicks, logits)
        best_gain, best_logits = scorer.preset.min_part_gain, logits
        for candidate in candidates:
            part = candidate.mask & (distance > 1)
            if (
                (candidate.mask & (distance < 3)).any()
                and candidate.mask_score > scorer.preset.min_part_score
                and compute_coverage(interior, part) > OUTLINE.min_part_enclosure
            ):
                penalty = OUTLINE.part_area_penalty * part.sum() / mask.sum()
                gain = scorer.compute_fit(mask | candidate.mask) - fit - penalty
                if gain > best_gain:
                    best_gain, best_logits = gain, candidate.logits
        logits = np.maximum(logits, best_logits)
        visited |= component & (compute_distance(seed) < 4 * margin + 4)
    return logits
