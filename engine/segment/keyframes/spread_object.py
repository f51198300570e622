"""Segment a thin, spread object in a box that is mostly background, such as a rider with ropes.

For such a box SAM 2 returns the background, with low confidence. The object's solid body is found
by single clicks instead, and its lines by a prompt that includes the body.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.keyframes.prompted_crop import (
    Candidate,
    PromptedCrop,
    compare_colours,
    create_box_clicks,
    create_interior_clicks,
)
from cleanplate.engine.segment.mask_ops import (
    Logits,
    compute_coverage,
    compute_distance,
    dilate_mask,
    select_thick_parts,
)
from cleanplate.onnx_models.sam2.model import FOREGROUND_LABEL


class SpreadObjectParameters(NamedTuple):
    """The search for the body, and the selection of what is attached to it."""

    max_mask_score: float = 0.8  # a box whose best mask scores higher is not searched
    seed_count: int = 14
    seed_sigmas_cells: tuple[float, float] = 2, 8  # of a band-pass filter of the mean logits
    seed_spacing_cells: int = 9
    proposal_count: int = 3
    min_body_score: float = 0.7
    min_body_enclosure: float = 0.98  # the fraction of the body inside the box
    max_body_fraction: float = 0.3  # of the box
    side_tolerance: float = 0.12  # the body is this close to two sides, as a fraction of the box
    min_body_coverage: float = 0.8  # a mask of the entire object covers this much of the body
    max_background_similarity: float = 0.65  # of the colours in a part and outside the box
    background_gain: float = 4  # the background consists of about this many materials
    line_radius_cells: int = 4  # a bundle of lines is narrower than twice this
    line_logit: float = -1  # a line is narrower than a cell, so its logits are low
    box_candidate_count: int = 16  # the first candidates, whose prompts have the region's own box
    min_ridge_logit: float = 1.2  # of a line above its surroundings, in their mean
    max_line_deficit: float = 2  # of its mean logit, below the body's
    max_part_deficit: float = 0.5  # the same, for a small part that touches the body
    detached_logit: float = -4  # the most that a cell away from the object keeps
    min_line_length_cells: int = 10
    min_line_elongation: float = 4


SPREAD_OBJECT = SpreadObjectParameters()


def segment_spread_object(
    crop: PromptedCrop, region: Mask, candidates: Sequence[Candidate], best: Candidate
) -> Logits | None:
    """Return the logits of a body in `region` with its attachments; None if `best` should stand.

    `candidates` are the masks predicted for the region, and `best` has the highest score of them.
    """
    tuning = SPREAD_OBJECT
    if best.mask_score > tuning.max_mask_score or not (
        body := _find_body(crop, region, candidates)
    ):
        return None
    clicks = create_box_clicks(Window.from_mask(region)) + create_interior_clicks(body.mask, 3)
    supersets = [
        candidate
        for candidate in (best, *crop.predict_masks(clicks))
        if compute_coverage(candidate.mask, body.mask) > tuning.min_body_coverage
    ]
    logits = body.logits
    if supersets:  # the first is `best`, if that contains the body
        logits = np.maximum(logits, supersets[0].logits)
    if not select_thick_parts(best.mask, tuning.line_radius_cells).any():
        logits = np.maximum(logits, best.logits)
    background = np.zeros_like(region)
    solid = select_thick_parts((logits > 0) & ~dilate_mask(body.mask, 1), tuning.line_radius_cells)
    count, labels = cv2.connectedComponents(solid.view(np.uint8))
    for part in (labels == label for label in range(1, count)):
        is_enclosed = compute_coverage(region, part) > tuning.min_body_enclosure
        background |= part & (not is_enclosed or _resembles_background(crop, region, part))
    # Connectivity is tested first, because a line can pass behind a solid part of the background.
    is_attached = select_components(logits > tuning.line_logit, body.mask) & region
    is_attached &= ~dilate_mask(background, tuning.line_radius_cells)
    lines = _find_lines(candidates, body.mask, region)
    limit = np.where(dilate_mask(is_attached | lines, 2), 0, np.float32(tuning.detached_logit))
    logits = np.where(is_attached, logits, np.minimum(-np.abs(logits), limit))
    logits = np.maximum(logits, body.logits)
    return np.where(lines, np.maximum(logits, tuning.min_ridge_logit), logits)


def _find_lines(candidates: Sequence[Candidate], body: Mask, region: Mask) -> Mask:
    """Return the thin ridges of the candidates' mean logits that touch `body` or point at it.

    No single mask may contain a rope, least of all one that passes behind something else.
    """
    tuning, kernel = SPREAD_OBJECT, np.ones((2 * SPREAD_OBJECT.line_radius_cells - 1,) * 2, "B")
    mean = np.mean([each.logits for each in candidates[: tuning.box_candidate_count]], axis=0)
    mean = cv2.blur(mean, (2, 2))  # removes the decoder's checkerboard
    is_ridge = cv2.morphologyEx(mean, cv2.MORPH_TOPHAT, kernel) > tuning.min_ridge_logit
    is_ridge &= region & ~body & (mean > np.median(mean[body]) - tuning.max_line_deficit)
    is_likely = (mean > np.median(mean[body]) - tuning.max_part_deficit) & region & ~body
    solid = dilate_mask(select_thick_parts(is_likely, tuning.line_radius_cells - 1), 2)
    lines = select_components((is_ridge | is_likely) & ~solid, dilate_mask(body, 1))
    count, labels = cv2.connectedComponents(is_ridge.view(np.uint8))
    for part in (labels == label for label in range(1, count)):
        points = cv2.findNonZero(part.view(np.uint8))
        width, length = sorted(cv2.minAreaRect(points)[1])
        if length > max(tuning.min_line_length_cells, tuning.min_line_elongation * width):
            dx, dy, x, y = cv2.fitLine(points, cv2.DIST_L2, 0, 0.01, 0.01).ravel()
            rows, columns = np.nonzero(body)
            lines |= part & (np.abs((columns - x) * dy - (rows - y) * dx).min() < 1)
    return lines


def _resembles_background(crop: PromptedCrop, region: Mask, part: Mask) -> bool:
    """Return whether most colours of the non-empty `part` are common outside `region`."""
    if region.all():
        return False
    similarity = compare_colours(crop.image, part, ~region, SPREAD_OBJECT.background_gain)
    return similarity > SPREAD_OBJECT.max_background_similarity


def _find_body(
    crop: PromptedCrop, region: Mask, candidates: Sequence[Candidate]
) -> Candidate | None:
    """Return the largest confident mask in `region` that reaches two of its sides, or None."""
    tuning, mean_logits = SPREAD_OBJECT, np.mean([c.logits for c in candidates], axis=0)
    fine, coarse = (cv2.GaussianBlur(mean_logits, (0, 0), s) for s in tuning.seed_sigmas_cells)
    saliency = np.where(region, fine - coarse, 0)
    allowed, box = compute_distance(region) <= 1, Window.from_mask(region)

    def is_plausible_body(candidate: Candidate) -> bool:
        if compute_coverage(allowed, candidate.mask) < tuning.min_body_enclosure:
            return False
        if compute_coverage(candidate.mask, region) > tuning.max_body_fraction:
            return False
        inner = Window.from_mask(candidate.mask)
        near = np.subtract(inner[:2], box[:2])
        gaps = np.array([near, np.subtract(box[2:], inner[2:]) - near]) / box[2:]
        side_count = np.count_nonzero(gaps < tuning.side_tolerance)
        return bool(side_count >= 2) and not _resembles_background(crop, region, candidate.mask)

    def count_solid_cells(candidate: Candidate) -> int:
        return int(select_thick_parts(candidate.mask).sum())

    proposals: list[Candidate] = []
    for _ in range(tuning.seed_count):
        y, x = map(int, np.unravel_index(saliency.argmax(), saliency.shape))
        if saliency[y, x] <= 0:
            break
        proposals += filter(is_plausible_body, crop.predict_masks([(x, y, FOREGROUND_LABEL)]))
        cv2.circle(saliency, (x, y), tuning.seed_spacing_cells, [0], cv2.FILLED)
    # One click is ambiguous, so only a prompt with a box gives a meaningful score.
    bodies: list[Candidate] = []
    for proposal in sorted(proposals, key=count_solid_cells)[-tuning.proposal_count :]:
        corners = create_box_clicks(Window.from_mask(proposal.mask).expand_window(2))
        refined = crop.predict_masks(corners + create_interior_clicks(proposal.mask, 3))
        bodies += [
            c for c in refined if c.mask_score > tuning.min_body_score and is_plausible_body(c)
        ]
    return max(bodies, key=count_solid_cells, default=None)
