"""Run every check on a solved removal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import EMPTY_WINDOW, Window, crop_or_pad
from cleanplate.engine.opencv_state import isolate_opencv
from cleanplate.engine.remove.hole_masks import MaskSequence
from cleanplate.engine.remove.patch import Origin, Patch
from cleanplate.engine.review import consistency
from cleanplate.engine.review.findings import Check, Finding, Findings, scale_region
from cleanplate.engine.review.leftovers import measure_leftovers
from cleanplate.engine.review.lines import find_broken_lines


@dataclass(frozen=True)
class ReviewParameters:
    """A review must cost little beside the solve, so it works on small images and on samples."""

    block_length: int = 8  # frames that share a window, and the checks that are made once
    line_interval: int = 4  # frames for which lines are checked once
    hole_side_pixels: int = 110  # the mean side of the hole's window, once it is reduced
    margin_pixels: int = 28  # around that
    max_pixel_count: int = 320 * 240  # of a block's reduced window
    effect_interval: int = 12  # frames for which the effect detector runs once
    min_effect_frame_count: int = 5  # fewer give it too few references
    matte_radius_frames: int = 6  # of the neighbours that a matte's area is compared with


PARAMETERS = ReviewParameters()


@isolate_opencv(single_threaded=True)
def review_frames(
    shot: Shot,
    frames: range,
    read_patch: Callable[[int], Patch],
    view: DisplayTransform,
    context: ExecutionContext,
) -> dict[int, Findings]:
    """Return the findings of each of `frames`, which lie between two cuts."""
    review = _Review(shot, frames, read_patch, view)
    length = PARAMETERS.block_length
    blocks = [frames[start : start + length] for start in range(0, len(frames), length)]

    def report_progress(stage: str, done_count: int, _: int) -> None:
        context.report_progress(stage, min(done_count * length, len(frames)), len(frames))

    block_context = replace(context, report_progress=report_progress)
    block_context.run_parallel("Reviewing", review.check_block, blocks)
    review.check_mattes()
    review.check_leftovers(context)
    return review.findings


class _Review:
    def __init__(
        self, shot: Shot, frames: range, read_patch: Callable[[int], Patch], view: DisplayTransform
    ) -> None:
        self._shot, self._frames, self._read_patch, self._view = shot, frames, read_patch, view
        self.findings: dict[int, Findings] = {frame: {} for frame in frames}
        self._holes, self._areas = MaskSequence(), dict.fromkeys(frames, 0)

    def check_block(self, block: range) -> None:
        """Check the frames of `block`, each against the frame before it."""
        frames = range(max(block.start - 1, self._frames.start), block.stop)
        patches = {frame: self._read_patch(frame) for frame in frames}
        for frame in block:
            self._record_hole(frame, patches[frame])
        boxes = [patch.window for patch in patches.values() if not patch.window.is_empty]
        if not boxes:
            return
        window, shape = self._plan_window(boxes)
        if min(shape) < consistency.PARAMETERS.min_side:
            return
        images, holes = {}, {}
        convert_image = self._view.fix_exposure(self._shot.plate.read_window(block[0], window))
        for frame in frames:
            images[frame], holes[frame] = self._render_view(
                frame, patches.pop(frame), window, shape, convert_image
            )

        def record_finding(check: Check, targets: Sequence[int], finding: Finding | None) -> None:
            if finding is not None:
                region = scale_region(finding.region, window, shape)
                for frame in filter(self._areas.get, targets):
                    self.findings[frame][check] = Finding(finding.value, region)

        flows = []
        for earlier, frame in pairwise(frames):
            flows.append(consistency.estimate_flow(images[frame], images[earlier]))
            hole = holes[frame] | holes[earlier]
            finding = consistency.compare_frames(images[frame], images[earlier], flows[-1], hole)
            record_finding(Check.FLICKER, [frame], finding)
        if len(flows) > 1:
            first, last = images[frames[0]], images[frames[-1]]
            flow = consistency.estimate_flow(
                last, first, reduce(consistency.chain_flows, flows[::-1])
            )
            finding = consistency.compare_frames(last, first, flow, holes[frames[-1]])
            record_finding(Check.DISAGREEMENT, block[len(block) // 2 :], finding)
            flow = consistency.estimate_flow(first, last, -flow)
            finding = consistency.compare_frames(first, last, flow, holes[frames[0]])
            record_finding(Check.DISAGREEMENT, block[: len(block) // 2], finding)
        for start in range(0, len(block), PARAMETERS.line_interval):
            sampled = block[start : start + PARAMETERS.line_interval]
            middle = sampled[len(sampled) // 2]
            plate = convert_image(self._shot.plate.read_window(middle, window))
            plate = _reduce_image(plate, shape)
            finding = find_broken_lines(plate, images[middle], holes[middle])
            record_finding(Check.BROKEN_LINE, sampled, finding)

    def check_mattes(self) -> None:
        """Compare each matte's area with the median areas before it and after it.

        Only a difference from both counts: an object that enters or leaves resembles one side.
        """
        areas, radius = list(self._areas.values()), PARAMETERS.matte_radius_frames
        for index, frame in enumerate(self._frames):
            sides = areas[max(index - radius, 0) : index], areas[index + 1 : index + radius + 1]
            if not all(sides):
                continue
            low, high = sorted(float(np.median(side)) for side in sides)
            floor = 0.1 * max(high, areas[index], 1)
            ratio = max(low / max(areas[index], floor), areas[index] / max(high, floor), 1)
            nearby = self._frames[max(index - radius, 0) : index + radius + 1]
            region = Window.from_windows(map(self._holes.get_window, nearby))
            self.findings[frame][Check.MATTE] = Finding(ratio, region)

    def check_leftovers(self, context: ExecutionContext) -> None:
        """Run the effect detector on a sample of the frames; each stands for those nearest it.

        The value is the median of neighbouring samples, since another object's shadow passes by.
        """
        present = [frame for frame in self._frames if self._areas[frame]]
        count = max(len(present) // PARAMETERS.effect_interval, PARAMETERS.min_effect_frame_count)
        count = min(count, len(present))
        if count < 2:
            return
        samples = [present[(2 * i + 1) * len(present) // (2 * count)] for i in range(count)]
        findings = measure_leftovers(self._shot, samples, self._holes, self._view, context)
        span = PARAMETERS.min_effect_frame_count
        for index, frame in enumerate(present):
            nearest = index * count // len(present)
            start = max(min(nearest - span // 2, count - span), 0)
            nearby = [each for each in samples[start : start + span] if each in findings]
            if value := float(np.median([findings[each].value for each in nearby] or 0)):
                sample = min((abs(n - frame), n) for n in nearby if findings[n].value)[1]
                own, other = self._holes.get_window(frame), self._holes.get_window(sample)
                x, y = own.x - other.x + (own.width - other.width) // 2, own.y - other.y
                region = findings[sample].region.translate_window(x, y) & self._shot.canvas
                self.findings[frame][Check.LEFTOVER] = Finding(value, region)
            elif nearby:
                self.findings[frame][Check.LEFTOVER] = Finding(0, EMPTY_WINDOW)

    def _record_hole(self, frame: int, patch: Patch) -> None:
        hole: Mask = patch.alpha > 0
        self._holes.write_mask(frame, hole, patch.window)
        self._areas[frame], display = int(np.count_nonzero(hole)), self._shot.display
        inpainted = (
            crop_or_pad(patch.origin, patch.window, patch.window & display) == Origin.INPAINTED
        )
        percent = 100 * np.count_nonzero(inpainted) / (display.width * display.height)
        region = Window.from_mask(inpainted).translate_window(*(patch.window & display)[:2])
        self.findings[frame][Check.INPAINTED] = Finding(percent, region)

    def _plan_window(self, boxes: Sequence[Window]) -> tuple[Window, tuple[int, int]]:
        """Return the window around `boxes`, and the rows and columns that it is reduced to."""
        side = np.sqrt(max(box.width * box.height for box in boxes))
        zoom = min(PARAMETERS.hole_side_pixels / side, 1)
        window = Window.from_windows(boxes).expand_window(round(PARAMETERS.margin_pixels / zoom))
        window &= self._shot.canvas
        zoom = min(zoom, np.sqrt(PARAMETERS.max_pixel_count / (window.width * window.height)))
        return window, (round(window.height * zoom), round(window.width * zoom))

    def _render_view(
        self,
        frame: int,
        patch: Patch,
        window: Window,
        shape: tuple[int, int],
        convert_image: Callable[[Image], Image],
    ) -> tuple[Image, Mask]:
        """Return the result in `window` as sRGB of `shape`, and its hole."""
        local = replace(patch, window=patch.window.translate_window(-window.x, -window.y))
        result = local.composite_over(self._shot.plate.read_window(frame, window))
        hole = crop_or_pad((patch.alpha > 0) * np.uint8(255), patch.window, window)
        is_hole = _reduce_image(hole, shape) > 127
        return _reduce_image(convert_image(result), shape), is_hole


def _reduce_image(image: Image, shape: tuple[int, int]) -> Image:
    """Return `image` resized to `shape`. Halving is several times as fast as an area filter."""
    while len(image) >= 2 * shape[0] and image.shape[1] >= 2 * shape[1]:
        image = cv2.resize(image, (image.shape[1] // 2, len(image) // 2))
    return cv2.resize(image, shape[::-1])
