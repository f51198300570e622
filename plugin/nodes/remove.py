"""The Remove node: its solve, and the one path from a solve to an output frame."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, convert_to_dtype
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.remove.inputs import Plane, RemoveInputs, RemoveSettings
from cleanplate.engine.remove.metadata import SolveSummary
from cleanplate.engine.remove.patch import Patch
from cleanplate.engine.remove.render import render_patch
from cleanplate.engine.review.findings import Findings
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.controls import build_settings
from cleanplate.plugin.nodes.base import Node
from cleanplate.plugin.nodes.inputs import NodeInputs

if TYPE_CHECKING:
    from cleanplate.engine.remove.solver import RemovalSolver
    from cleanplate.plugin.nodes.segment import SegmentNode

# Indexed by Origin: black, green, blue, red, yellow, cyan and magenta.
ORIGIN_COLOURS = np.array(
    [[0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 1]], np.float32
)


def check_opencl_device(context: ExecutionContext) -> None:
    """Raise MachineError unless the context's OpenCL device runs a kernel."""
    from cleanplate.cl_kernels.discovery import open_device  # a render loads no OpenCL

    open_device(context.device, context.threads)


class RemoveNode(Node):
    """Removes what the "matte" input covers or, without one, what the prompts mark."""

    name = "remove"
    _solver: "RemovalSolver | None" = None  # until every frame is solved

    def check_inputs(self) -> None:
        """Raise CleanplateError unless a matte, valid prompts or a trained model marks the object.

        It reads no pixels.
        """
        if not self.inputs.marks_object(self.values):
            raise CleanplateError("there is no saved solve to render from: give a matte or strokes")
        if "matte" not in self.inputs.mattes:
            self._build_segment_node().check_inputs()

    def render_frame(self, frame: int) -> Image:
        """Return the image that the `view` control selects for `frame`, on the whole canvas.

        Raises CleanplateError if the frame's plate differs from the one that was solved.
        """
        plate = self.read_plate(frame)
        return self.apply_patch(self.render_patch(frame), plate)

    def render_patch(self, frame: int, grain: float | None = None) -> Patch:
        """Return the fill of `frame` from the solve alone. `grain` overrides that control."""
        grain = self.values["grain"] if grain is None else grain
        return render_patch(self.get_solve([frame]), frame, grain)

    def find_paint_frame(self) -> int | None:
        """Return the frame where a clean plate would help most, or None if none is needed."""
        index = self.get_solve().metadata.get("paint")
        return None if index is None else self.shot.frames[int(index)]

    def select_paint_frame(self, frame: int | None) -> int:
        """Return `frame` after checking it, or for None the best frame to paint."""
        frames, selected = self.shot.frames, self.find_paint_frame() if frame is None else frame
        if selected is None:
            raise CleanplateError(
                "no visible area is inpainted, so no frame needs painting: "
                "to paint one anyway, give its number or use the result"
            )
        if selected not in frames:
            span = f"{frames[0]}-{frames[-1]}"
            raise CleanplateError(f"frame {selected!r:.60} is outside the shot: use {span}")
        return int(selected)

    def apply_patch(
        self, patch: Patch, plate: Image, data_window: Window | None = None, in_place: bool = False
    ) -> Image:
        """Return the image that the `view` control selects, in the plate's size and pixel type.

        `plate` (height, width, channels) covers `data_window`, by default the canvas, which must
        contain `patch.window`. "result" has the plate's channels, and is `plate` itself if
        `in_place`. "patch" is premultiplied colour and alpha, "origin" RGB, the rest one channel.
        """
        data_window, view = data_window or self.shot.canvas, self.values["view"]
        if view == "result":
            result = plate if in_place else plate.copy()
            region = result[patch.window.get_slices_in(data_window)]
            region[:] = replace(patch, window=Window(0, 0, *patch.window[2:])).composite_over(
                region
            )
            return result
        alpha = patch.alpha[..., None]
        if view == "patch":
            colour: Image = patch.colour[..., : 3 if plate.shape[2] >= 3 else 1]
            premultiplied: Image = colour * alpha
            image = np.dstack([premultiplied, alpha])
        elif view == "missing":
            image = patch.missing[..., None]
        else:
            image = alpha if view == "matte" else ORIGIN_COLOURS[patch.origin]
        return crop_or_pad(convert_to_dtype(image, plate.dtype), patch.window, data_window)

    def _review_solve(self, solve: Solve, frames: Sequence[int]) -> dict[int, Findings]:
        from cleanplate.engine.review.reviewer import review_frames  # a render loads no detector

        findings = super()._review_solve(solve, frames)
        subshots = msgspec.convert(solve.metadata, SolveSummary).subshots
        cuts = {solve.frames[subshot.start_index] for subshot in subshots}
        starts = [frame for frame in frames if frame in cuts or frame - 1 not in findings]
        ends = [frame + 1 for frame in frames if frame + 1 in cuts or frame + 1 not in findings]
        view = DisplayTransform(self.values.get("colorspace") or self.shot.colorspace)
        read_patch = partial(render_patch, solve, grain_amount=0)
        for run in map(range, starts, ends):
            reviewed = review_frames(self.shot, run, read_patch, view, self.context)
            for frame, each in reviewed.items():
                findings[frame] |= each
        return findings

    def _build_segment_node(self) -> "SegmentNode":
        from cleanplate.plugin.nodes.segment import SegmentNode  # a render loads no tracker

        inputs, values = NodeInputs(prompts=self.inputs.prompts), self.values | {"solve": ""}
        return SegmentNode(self.shot, inputs, values, self.context)

    def _compute_solve(self, frames: Collection[int]) -> Solve:
        solver = self._solver = self._solver or self._create_solver()
        solve = solver.solve_frames(frames)
        self._solver = solver if solve.unsolved_frames else None
        return solve

    def _cache_part(self, frames: Collection[int]) -> None:
        self._create_solver().cache_chunks(frames)

    def _discard_solve(self) -> None:
        self._solve = self._solver = None

    def _create_solver(self) -> "RemovalSolver":
        check_opencl_device(self.context)
        from cleanplate.engine.remove.solver import RemovalSolver

        mattes = dict(self.inputs.mattes)
        if "matte" not in mattes:
            segment = self._build_segment_node()
            segment.get_solve()  # now, so that its progress is not nested in Remove's
            mattes = segment.build_removal_mattes(mattes, self.values["invert"])
        strokes = self.inputs.prompts.select_strokes("plane")
        planes = tuple(Plane(stroke.frame, stroke.points) for stroke in strokes)
        inputs = RemoveInputs(**mattes, clean=self.inputs.clean_plates, planes=planes)
        settings = build_settings(RemoveSettings, self.values)
        return RemovalSolver(self.shot, inputs, settings, self.context)
