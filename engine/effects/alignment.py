"""Small copies of a subshot's frames, aligned on the ground, from which EffectNet's inputs come."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from cleanplate.engine.effects.ground import Homography, estimate_ground_motion
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.onnx_models.effects import inputs


class ObjectMasks(Protocol):
    """Where one object is on each frame."""

    def get_box(self, frame: int) -> Window:
        """Return the object's bounding window, which is empty where it is absent."""

    def sample_mask(self, frame: int, shape: Sequence[int]) -> Mask:
        """Return its boolean mask over the whole canvas, resized to (rows, columns)."""


@dataclass(frozen=True)
class AlignmentParameters:
    """Margins are multiples of the object's size."""

    side_margin: float = 4
    top_margin: float = 1
    bottom_margin: float = 1.5
    crop_pixel_count: int = 240 * 120
    max_object_pixels: float = 76  # the largest size that the network was trained on
    overview_zoom: float = 2  # times that of a typical crop
    overview_side_limits: tuple[int, int] = 320, 1280
    reference_count: int = 8
    reference_offsets: tuple[int, ...] = 8, 3, 16, 32, 24, 12, 5, 44, 1, 2, 4  # best first


PARAMETERS = AlignmentParameters()


class NetworkInputs(NamedTuple):
    """The features of onnx_models/effects/inputs.py, and the window that they cover."""

    window: Window
    features: Image


class AlignedFrames:
    """`frames` lie between two cuts. `is_empty` says that the object is on none of them."""

    def __init__(
        self, shot: Shot, frames: Sequence[int], masks: ObjectMasks, view: DisplayTransform
    ) -> None:
        self._shot, self._frames, self._masks, self._view = shot, frames, masks, view
        self._boxes = [masks.get_box(frame) for frame in frames]
        zooms = [self._plan_crop(box)[1] for box in self._boxes if not box.is_empty]
        self.is_empty = not zooms
        sides = np.array([shot.canvas.height, shot.canvas.width * shot.pixel_aspect])
        longer_side = sides.max() * PARAMETERS.overview_zoom * np.median(zooms or 1)
        zoom = min(np.clip(longer_side, *PARAMETERS.overview_side_limits) / sides.max(), 1)
        self._shape = np.maximum(np.rint(sides * zoom), 1).astype(int).tolist()
        self._overviews = ScratchFile()
        self._steps: list[Homography] = []  # from each overview to the next

    def align_frames(self, context: ExecutionContext) -> None:
        """Read every frame once, and estimate the ground's motion between consecutive ones."""
        indices = range(len(self._frames))
        context.run_parallel("Reading for effects", self._store_overview, indices)
        self._steps = list(
            context.map_parallel("Aligning the ground", self._align_frame, indices[:-1])
        )

    def build_inputs(self, index: int) -> NetworkInputs | None:
        """Return the inputs for `frames[index]`, or None if the object is not on it."""
        if self._boxes[index].is_empty:
            return None
        window, zoom = self._plan_crop(self._boxes[index])
        sides = np.array([window.width * self._shot.pixel_aspect, window.height]) * zoom
        step = inputs.SIDE_STEP_PIXELS
        size = (np.maximum(np.rint(sides / step), 2) * step).astype(int).tolist()
        scale = np.divide(self._shape[::-1], self._shot.canvas[2:])
        cell = np.divide(window[2:], size) * scale
        crop = np.eye(3)  # from the crop to the overview
        crop[:2] = np.c_[np.diag(cell), window[:2] * scale + cell / 2 - 0.5]
        image = self._warp_overview(index, crop, size, float(cell.min()))
        mask = image[..., 3] == inputs.OCCLUDED
        if not mask.any():
            return None
        references = [
            self._warp_overview(
                other, self._chain_motion(index, other) @ crop, size, float(cell.min())
            )
            for other in self._select_references(index)
        ]
        stack = np.stack(references or [np.zeros_like(image)])
        return NetworkInputs(window, inputs.build_features(image[..., :3], mask, stack))

    def _plan_crop(self, box: Window) -> tuple[Window, float]:
        """Return the window that is searched, and the network's pixels to a row of the canvas."""
        aspect = self._shot.pixel_aspect
        size = inputs.measure_object_size(box.width * aspect, box.height)
        side = round(PARAMETERS.side_margin * size / aspect)
        top, bottom = round(PARAMETERS.top_margin * size), round(PARAMETERS.bottom_margin * size)
        window = Window(box.x - side, box.y - top, box.width + 2 * side, box.height + top + bottom)
        window &= self._shot.canvas
        zoom = np.sqrt(PARAMETERS.crop_pixel_count / (window.width * aspect * window.height))
        return window, float(min(zoom, PARAMETERS.max_object_pixels / size, 1.5))

    def _store_overview(self, index: int) -> None:
        frame = self._frames[index]
        is_object = self._masks.sample_mask(frame, self._shape)
        state = np.where(is_object, np.uint8(inputs.OCCLUDED), np.uint8(inputs.VISIBLE))
        plate = self._shot.plate.read_window(frame, self._shot.canvas)
        self._overviews[index] = np.dstack([self._view.convert_to_srgb(plate, self._shape), state])

    def _align_frame(self, index: int) -> Homography:
        first, second = self._overviews[index], self._overviews[index + 1]
        earlier, later = (cv2.cvtColor(each, cv2.COLOR_RGBA2GRAY) for each in (first, second))
        return estimate_ground_motion(earlier, later, first[..., 3] == inputs.OCCLUDED)

    def _chain_motion(self, index: int, other: int) -> Homography:
        matrix = np.eye(3)
        for step in self._steps[min(index, other) : max(index, other)]:
            matrix = step @ matrix
        return matrix if other > index else np.linalg.inv(matrix)

    def _select_references(self, index: int) -> list[int]:
        others = [index + sign * step for step in PARAMETERS.reference_offsets for sign in (1, -1)]
        available = [other for other in others if 0 <= other < len(self._frames)]
        return sorted(available[: PARAMETERS.reference_count], key=lambda other: abs(other - index))

    def _warp_overview(self, index: int, matrix: Homography, size: list[int], cell: float) -> Image:
        """`cell` is the spacing of the samples in overview pixels, which sets the anti-aliasing."""
        overview = self._overviews[index]
        state = np.ascontiguousarray(overview[..., 3])
        if cell > 1.3:
            overview = cv2.GaussianBlur(overview, (0, 0), 0.35 * cell)
        linear, nearest = (
            cv2.WARP_INVERSE_MAP | method for method in (cv2.INTER_LINEAR, cv2.INTER_NEAREST)
        )
        image = cv2.warpPerspective(overview, matrix, size, None, linear, cv2.BORDER_REPLICATE)
        image[..., 3] = cv2.warpPerspective(state, matrix, size, flags=nearest)
        return image
