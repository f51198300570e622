"""Add and subtract strokes: segment the object under them, or correct an existing mask."""

from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.keyframes.prompted_crop import (
    Candidate,
    PromptedCrop,
    compute_border_coverage,
    create_box_clicks,
    create_interior_clicks,
)
from cleanplate.engine.segment.mask_ops import (
    CERTAIN_LOGIT,
    Logits,
    compute_coverage,
    compute_distance,
    compute_mean_side,
    select_thick_parts,
)
from cleanplate.engine.segment.prompts import Prompts, Stroke
from cleanplate.onnx_models.sam2.model import BACKGROUND_LABEL, FOREGROUND_LABEL, Click


class BrushParameters(NamedTuple):
    """Candidate selection for strokes, and for corrections from `anchor_distance_cells` on."""

    click_counts: tuple[int, ...] = 2, 4, 8  # for each add stroke; each count is one prompt
    score_tolerance: float = 0.1  # the largest candidate within this of the best score wins
    box_margins: tuple[float, ...] = 0, 0.2  # fractions of the mean side
    min_superset_recall: float = 0.9  # the fraction of the best mask that a completion contains
    min_superset_precision: float = 0.75  # the fraction of a completion inside the best mask
    anchor_distance_cells: int = 8  # from the stroke to clicks on the unchanged part
    max_prompt_logit: float = 4
    change_penalty: float = 0.5  # times the changed fraction of the mask
    border_penalty: float = 2  # times the change's border coverage
    max_border_coverage: float = 0.02  # a solid addition with more is background
    min_stability: float = 0.5  # and so is one with a lower stability
    local_radius_cells: int = 4  # of background, only the cells this near the stroke are added
    blend_radius_cells: int = 2
    component_removal_fraction: float = 0.8  # subtracting more removes the entire component
    max_missed_fraction: float = 0.3  # if more of the stroke is unchanged, it is applied directly


BRUSH = BrushParameters()


def segment_strokes(crop: PromptedCrop, prompts: Prompts) -> Logits:
    """Return the logits of the entire object under the add strokes of `prompts`."""
    additions = prompts.select_strokes("add")
    negative = crop.sample_clicks(prompts.select_strokes("subtract"), 3, BACKGROUND_LABEL)
    brush_mask = np.any([crop.rasterise_stroke(stroke) for stroke in additions], axis=0)
    samples = (crop.sample_clicks(additions, n, FOREGROUND_LABEL) for n in BRUSH.click_counts)
    click_sets = list(dict.fromkeys(map(tuple, samples)))
    candidates = [c for clicks in click_sets for c in crop.predict_masks([*clicks, *negative])]

    def score_candidate(candidate: Candidate) -> float:
        score = candidate.mask_score + compute_coverage(candidate.mask, brush_mask)
        return score - compute_border_coverage(candidate.mask)

    # One click fits a part as well as the entire object, which is more often intended.
    tolerance = BRUSH.score_tolerance * (3 if max(map(len, click_sets)) == 1 else 1)
    min_score = max(map(score_candidate, candidates)) - tolerance
    best = max((c for c in candidates if score_candidate(c) >= min_score), key=lambda c: c.area)
    if not best.area:
        return best.logits
    return _complete_mask(crop, best, candidates, [*click_sets[-1], *negative])


def limit_flood(crop: PromptedCrop, logits: Logits, prompts: Prompts) -> Logits:
    """Return `logits`, limited to near the add strokes if they flood the crop's background."""
    if not (_is_unstable(logits, logits > 0) and _reaches_border(logits > 0)):
        return logits
    brush_mask = np.any([*map(crop.rasterise_stroke, prompts.select_strokes("add"))], axis=0)
    is_near = compute_distance(brush_mask) <= BRUSH.local_radius_cells
    return np.where(is_near, logits, -CERTAIN_LOGIT)


def _is_unstable(logits: Logits, region: Mask) -> bool:
    """Return whether `logits` are near 0 over `region`, as they are on a flooded background."""
    is_possible = (logits > -1) & (compute_distance(region) <= BRUSH.blend_radius_cells)
    return compute_coverage(logits > 1, is_possible) < BRUSH.min_stability


def _reaches_border(mask: Mask) -> bool:
    """Return whether the crop truncates `mask`. SAM 2's outermost cells are unreliable."""
    return compute_border_coverage(mask[1:-1, 1:-1]) > BRUSH.max_border_coverage


def _complete_mask(
    crop: PromptedCrop, best: Candidate, candidates: list[Candidate], clicks: list[Click]
) -> Logits:
    """Prompt again with boxes round `best`; return the cells on which two good supersets agree."""
    box = Window.from_mask(best.mask)
    for margin in BRUSH.box_margins:
        corners = create_box_clicks(box.expand_window(int(margin * compute_mean_side(box))))
        for mask_prompt in None, best.logits:
            candidates = candidates + crop.predict_masks(corners + clicks, mask_prompt)
    supersets = [
        candidate.logits
        for candidate in candidates
        if compute_coverage(candidate.mask, best.mask) > BRUSH.min_superset_recall
        and compute_coverage(best.mask, candidate.mask) > BRUSH.min_superset_precision
        and candidate.mask_score > best.mask_score - 2 * BRUSH.score_tolerance
    ]
    return np.asarray(np.sort([best.logits, *supersets], axis=0)[-2])


def correct_logits(crop: PromptedCrop, logits: Logits, stroke: Stroke) -> Logits:
    """Return `logits` with the part under `stroke` added or subtracted, and the rest unchanged."""
    is_add = stroke.kind == "add"
    sign, label = (1, FOREGROUND_LABEL) if is_add else (-1, BACKGROUND_LABEL)
    brush_mask, mask = crop.rasterise_stroke(stroke), logits > 0
    target = brush_mask & (mask != is_add)
    if not target.any():
        return logits
    clicks = create_interior_clicks(target, min(5, 1 + int(target.sum()) // 8))
    unchanged = mask & (compute_distance(brush_mask) > BRUSH.anchor_distance_cells)
    # Each candidate is positive where it would change the mask.
    candidates = crop.predict_masks(clicks)
    if anchors := create_interior_clicks(unchanged, 3):
        clicks = anchors + [(x, y, label) for x, y, _ in clicks]
        prompt = np.clip(logits, -BRUSH.max_prompt_logit, BRUSH.max_prompt_logit)
        predictions = crop.predict_masks(clicks, prompt)
        candidates += [Candidate(sign * c.logits, c.predicted_iou) for c in predictions]

    is_near = compute_distance(brush_mask) <= BRUSH.local_radius_cells

    def select_change(candidate: Candidate) -> tuple[Mask, bool]:
        """Return the cells that `candidate` changes, and whether it floods the background."""
        change = select_components(candidate.mask & (mask != is_add), target)
        solid = select_thick_parts(change) & ~is_near
        if (
            is_add
            and solid.any()
            and (_is_unstable(candidate.logits, change) or _reaches_border(solid))
        ):
            return change & is_near, True
        return change, False

    def score_candidate(candidate: Candidate) -> float:
        change, is_flood = select_change(candidate)
        score = compute_coverage(change, target) + candidate.predicted_iou - is_flood
        score -= BRUSH.change_penalty * compute_coverage(change, mask | change)
        return score - BRUSH.border_penalty * compute_border_coverage(change)

    best = max(candidates, key=score_candidate)
    change = select_change(best)[0]
    signed, radius = sign * logits, BRUSH.blend_radius_cells
    signed = np.where(compute_distance(change) <= radius, np.maximum(signed, best.logits), signed)
    if not is_add:
        component = select_components(mask, target)
        if compute_coverage(signed > 0, component) > BRUSH.component_removal_fraction:
            signed[compute_distance(component) <= radius] = CERTAIN_LOGIT  # leaves no thin border
    missed = target & (signed <= 0)
    if stroke.radius or compute_coverage(missed, target) > BRUSH.max_missed_fraction:
        signed[missed] = CERTAIN_LOGIT / 2
    return np.asarray(sign * signed)
