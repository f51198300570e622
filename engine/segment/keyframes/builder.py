"""Convert one object's prompts on one frame to its detection on that frame."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.arrays import Mask, convert_to_float
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.crops import CELL_SIDE_PIXELS, CropSampler
from cleanplate.engine.segment.detection import Detection
from cleanplate.engine.segment.keyframes.brush import (
    BRUSH,
    correct_logits,
    limit_flood,
    segment_strokes,
)
from cleanplate.engine.segment.keyframes.outline import OUTLINE, segment_region
from cleanplate.engine.segment.keyframes.prompted_crop import (
    PromptedCrop,
    compute_border_coverage,
    create_box_clicks,
    create_interior_clicks,
)
from cleanplate.engine.segment.keyframes.spread_object import SPREAD_OBJECT
from cleanplate.engine.segment.keyframes.wires import (
    WIRE_STROKE,
    detect_wire,
    is_same_wire,
    touches_wire,
)
from cleanplate.engine.segment.logit_mask import (
    EMPTY_MASK,
    LogitMask,
    merge_masks,
    resample_to_common_grid,
)
from cleanplate.engine.segment.mask_ops import (
    CERTAIN_LOGIT,
    compute_coverage,
    compute_distance,
    convert_to_logits,
    dilate_mask,
    fill_holes,
    find_boundary,
)
from cleanplate.engine.segment.polylines import (
    compute_length,
    compute_stroke_bounds,
    rasterise_stroke,
)
from cleanplate.engine.segment.prompts import Box, KeyMask, Prompts, Stroke
from cleanplate.engine.segment.wire_fit import CONTROL_POINT_COUNT, WIRE_FIT, Wire
from cleanplate.errors import CleanplateError
from cleanplate.onnx_models.sam2.model import FOREGROUND_LABEL, Sam2


class KeyframeParameters(NamedTuple):
    """Prompt interpretation. Crop margins are fractions of the prompt's mean side."""

    token_count: int = 1100  # more than in tracking, since every frame depends on a keyframe
    correction_token_count: int = 700  # fewer, since the artist waits for a correction
    key_mask_margin: float = 0.35
    box_margin: float = 0.25
    outline_margin: float = 0.15
    stroke_margin: float = 0.3
    stroke_grid_cells: int = 256  # the largest grid on which strokes are compared with a mask
    max_wire_overlap: float = 0.7  # a stroke with more of its length on the mask is not a wire
    min_object_score: float = 0.8  # the mask score of an object that encloses a stripe or key mask
    min_stripe_enclosure: float = 0.9  # the fraction of a line inside that object
    max_border_coverage: float = 0.05  # of that object
    score_tolerance: float = 0.05  # a key mask is compared with candidates this close to the best
    min_exact_boundary: float = 0.45  # a key mask with a higher boundary precision is exact
    min_key_mask_enclosure: float = 0.95  # the fraction of an undersized key mask in its object
    min_key_mask_coverage: float = 0.5  # the fraction of that object in the key mask
    max_detail_ratio: float = 1.1  # a rough mask's size-to-thickness ratio over its object's
    max_logit_gain: float = 5
    max_crop_count: int = 3  # for the strokes of a new object, while a crop truncates it
    max_point_count: int = 12  # the points of an add stroke that are applied as corrections


KEYFRAME = KeyframeParameters()
KEYFRAME_KEY = KEYFRAME, BRUSH, OUTLINE, SPREAD_OBJECT, WIRE_STROKE, WIRE_FIT  # for cache keys


@dataclass(frozen=True)
class KeyframeBuilder:
    """Interprets prompts on `frame`."""

    model: Sam2
    sampler: CropSampler
    frame: int

    def build_detection(self, prompts: Prompts, prior: Detection) -> Detection:
        """Return the object of `prompts`. `prior` is the tracked detection that strokes correct."""
        mask, wires = prior.object_mask, list(prior.visible_wires)
        if prompts.defines_object:
            masks = [*map(self._convert_key_mask, prompts.keys)]
            masks += map(self._segment_box, prompts.boxes)
            masks += map(self._segment_outline, prompts.select_strokes("outline"))
            mask = merge_masks(masks)
        strokes = []  # those that apply to the mask, not to a wire
        for stroke in prompts.strokes:
            if stroke.kind == "subtract":
                remaining = [wire for wire in wires if not touches_wire(stroke, wire)]
                if len(remaining) == len(wires):
                    strokes.append(stroke)
                wires = remaining
            elif stroke.kind == "add":
                wire = self._detect_wire(stroke, mask)
                if wire is None:
                    strokes.append(stroke)
                elif crossing_stroke := self._cross_stripe(stroke, wire):
                    strokes.append(crossing_stroke)
                else:
                    wires = [*(other for other in wires if not is_same_wire(wire, other)), wire]
        if mask.is_empty and any(stroke.kind == "add" for stroke in strokes):
            mask = self._segment_strokes(Prompts(tuple(strokes)))
            # The segments of a fast stroke can leave the object; its sampled points do not.
            strokes = [point for stroke in strokes for point in _split_add_stroke(stroke)]
        if strokes and not mask.is_empty:
            mask = self._apply_corrections(mask, strokes)
        stacked_wires = np.array(wires, np.float32).reshape(-1, CONTROL_POINT_COUNT, 4)
        return Detection(_normalise_confidence(mask), 1, wires=stacked_wires)

    def _detect_wire(self, stroke: Stroke, mask: LogitMask) -> Wire | None:
        """Return the thin line along `stroke`; None if there is none or `mask` covers it."""
        box = self._clip_to_canvas(compute_stroke_bounds([stroke]))
        inside = _sample_coarsely(mask, box)
        centre_line = rasterise_stroke(replace(stroke, radius=0), box, inside.shape)
        if compute_coverage(inside, centre_line) > KEYFRAME.max_wire_overlap:
            return None
        return detect_wire(self.sampler, self.frame, stroke)

    def _cross_stripe(self, stroke: Stroke, wire: Wire) -> Stroke | None:
        """Return a stroke across `wire` if it is a stripe on a larger object, else None."""
        line = replace(stroke, points=tuple(wire[:, :2].tolist()), radius=0)
        box = compute_stroke_bounds([line]).expand_window(int(compute_length(line.points) / 2))
        crop = self._encode_crop(box, 0, KEYFRAME.correction_token_count)
        before, middle, after = wire[len(wire) // 2 - 1 : len(wire) // 2 + 2, :2]
        normal = (after - before)[::-1] * (-1, 1) / (np.linalg.norm(after - before) + 1e-9)
        normal *= 4 * wire[0, 2] + 2 * CELL_SIDE_PIXELS / crop.zoom[1]
        sides = np.array([middle + normal, middle - normal])
        clicks = [(x, y, FOREGROUND_LABEL) for x, y in crop.map_to_cells(sides).tolist()]
        is_stripe = any(
            candidate.mask_score > KEYFRAME.min_object_score
            and compute_border_coverage(candidate.mask) < KEYFRAME.max_border_coverage
            and compute_coverage(fill_holes(candidate.mask), crop.rasterise_stroke(line))
            > KEYFRAME.min_stripe_enclosure
            for candidate in crop.predict_masks(clicks)
        )
        return replace(line, points=tuple(sides.tolist())) if is_stripe else None

    def _encode_crop(
        self, box: Window, margin: float, token_count: int = KEYFRAME.token_count
    ) -> PromptedCrop:
        crop = self.sampler.create_crop_around(self._clip_to_canvas(box), margin, token_count)
        return PromptedCrop(self.model, self.sampler, self.frame, crop)

    def _clip_to_canvas(self, box: Window) -> Window:
        """Return the part of `box` on the canvas; raise CleanplateError if there is none."""
        box &= self.sampler.shot.canvas
        if box.is_empty:
            width, height = self.sampler.shot.display[2:]
            raise CleanplateError(
                f"a prompt on frame {self.frame} is outside the {width}x{height} image: "
                "give pixels from its top left corner"
            )
        return box

    def _convert_key_mask(self, key: KeyMask) -> LogitMask:
        """Return an exact key mask unchanged, and a rough one snapped to its object."""
        canvas = self.sampler.shot.canvas
        matte = np.nan_to_num(convert_to_float(key.matte.read_window(self.frame, canvas)))
        binary = matte > min(float(matte.max()), 1) / 2  # a label image may peak well below 1
        if not binary.any():
            return EMPTY_MASK
        window = Window.from_mask(binary).expand_window(4) & canvas
        key_mask = LogitMask.from_logits(window, convert_to_logits(binary[window.slices]))
        crop = self._encode_crop(window, KEYFRAME.key_mask_margin)
        logits = crop.resample_mask(key_mask)
        region = logits > 0
        if not region.any():
            return key_mask
        candidates = crop.predict_masks(create_box_clicks(Window.from_mask(region)))
        min_score = max(c.mask_score for c in candidates) - KEYFRAME.score_tolerance
        if any(_is_exact(region, c.mask) for c in candidates if c.mask_score > min_score):
            return key_mask
        # A rough mask lies either inside the object's boundary or loosely round it.
        candidates = crop.predict_masks(create_interior_clicks(region, 4))
        best = max(candidates, key=lambda candidate: candidate.mask_score)
        if (
            best.mask_score > KEYFRAME.min_object_score
            and compute_coverage(fill_holes(best.mask), region) > KEYFRAME.min_key_mask_enclosure
            and compute_coverage(region, best.mask) > KEYFRAME.min_key_mask_coverage
        ):
            return merge_masks([key_mask, crop.create_mask(best.logits)])
        snapped_logits, is_object = segment_region(crop, compute_distance(region) <= 1)
        snapped = crop.create_mask(snapped_logits)
        max_detail = KEYFRAME.max_detail_ratio * snapped.size_to_thickness_ratio
        is_rough = is_object and crop.create_mask(logits).size_to_thickness_ratio < max_detail
        return snapped if is_rough and not _is_exact(region, snapped_logits > 0) else key_mask

    def _segment_box(self, box: Box) -> LogitMask:
        window = Window(round(box.x), round(box.y), round(box.width) or 1, round(box.height) or 1)
        crop = self._encode_crop(window, KEYFRAME.box_margin)
        region = crop.resample_mask(LogitMask.from_logits(window, np.full((1, 1), CERTAIN_LOGIT)))
        return crop.create_mask(segment_region(crop, compute_distance(region > 0) <= 2)[0])

    def _segment_outline(self, stroke: Stroke) -> LogitMask:
        crop = self._encode_crop(compute_stroke_bounds([stroke]), KEYFRAME.outline_margin)
        region = crop.rasterise_stroke(stroke)
        return crop.create_mask(segment_region(crop, region)[0]) if region.any() else EMPTY_MASK

    def _segment_strokes(self, prompts: Prompts) -> LogitMask:
        """Find the object's extent in a wide crop, and then its shape in a close one."""
        box = self._clip_to_canvas(compute_stroke_bounds(prompts.select_strokes("add")))
        margin = max(*box[2:], max(self.sampler.shot.canvas[2:]) // 4)
        crop = self._encode_crop(box.expand_window(margin), 0)
        mask = crop.create_mask(segment_strokes(crop, prompts))
        for _ in range(KEYFRAME.max_crop_count):
            crop = self._encode_crop(mask.box | box, KEYFRAME.stroke_margin)
            mask = crop.create_mask(segment_strokes(crop, prompts))
            if not self.sampler.is_truncated(mask):
                return mask
        return crop.create_mask(limit_flood(crop, crop.resample_mask(mask), prompts))

    def _apply_corrections(self, mask: LogitMask, strokes: list[Stroke]) -> LogitMask:
        """Return `mask` corrected by each stroke in order, at its own resolution elsewhere."""
        box = compute_stroke_bounds(strokes) & self.sampler.shot.canvas
        if box.is_empty:
            return mask
        inside = _sample_coarsely(mask, box)
        brush_masks = ((rasterise_stroke(s, box, inside.shape), s.kind == "add") for s in strokes)
        if all((inside[brush_mask] == is_add).all() for brush_mask, is_add in brush_masks):
            return mask
        token_count = KEYFRAME.correction_token_count
        crop = self._encode_crop(mask.box | box, KEYFRAME.stroke_margin, token_count)
        before = after = crop.resample_mask(mask)
        for stroke in strokes:
            after = correct_logits(crop, after, stroke)
        changed = convert_to_logits(dilate_mask((after > 0) != (before > 0), 2))
        masks = [mask, crop.create_mask(after), crop.create_mask(changed)]
        window, (original, corrected, changed) = resample_to_common_grid(masks)
        return LogitMask.from_logits(window, np.where(changed > 0, corrected, original))


def _sample_coarsely(mask: LogitMask, box: Window) -> Mask:
    """Return `mask` over `box` as booleans, with at most `stroke_grid_cells` on each axis."""
    return mask.resample_logits(box, [min(n, KEYFRAME.stroke_grid_cells) for n in box.shape]) > 0


def _normalise_confidence(mask: LogitMask) -> LogitMask:
    """Scale up the low logits of a loose prompt, which later steps would read as uncertainty."""
    if mask.is_empty:
        return mask
    median = float(np.median(mask.logits[mask.logits > 0]))
    gain = np.clip(CERTAIN_LOGIT / median, 1, KEYFRAME.max_logit_gain)
    return LogitMask.from_logits(mask.window, mask.logits.astype(np.float32) * gain)


def _split_add_stroke(stroke: Stroke) -> list[Stroke]:
    """Return an add stroke as one-point strokes, and any other stroke unchanged."""
    if stroke.kind != "add":
        return [stroke]
    points = stroke.points[:: 1 + len(stroke.points) // KEYFRAME.max_point_count]
    return [replace(stroke, points=(point,), radius=0) for point in points]


def _is_exact(mask: Mask, predicted: Mask) -> bool:
    """Return whether enough of the boundary of `mask` is within one cell of that of `predicted`."""
    distances = compute_distance(find_boundary(predicted))[find_boundary(mask)]
    return not len(distances) or float((distances <= 1).mean()) > KEYFRAME.min_exact_boundary
