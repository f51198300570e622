"""The motion stage: the motion of each pair of consecutive frames, cached by content."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import lru_cache

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.align import Aligner
from cleanplate.engine.motion.camera import Thumbnail, estimate_camera_motion
from cleanplate.engine.motion.change import detect_change
from cleanplate.engine.motion.flow import FlowEstimator
from cleanplate.engine.motion.layers import SeparatedMotion, separate_motion
from cleanplate.engine.motion.warp import Homography, Warp, compute_bounding_window
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.results import PairMotions
from cleanplate.engine.storage.store import Record, RecordStore


@dataclass(frozen=True)
class MotionParameters:
    """Where dense motion is estimated."""

    max_hole_distance: int = 8  # frames; further from any hole, only the camera is tracked
    search_radius_cells: int = 8  # around the camera's prediction


PARAMETERS = MotionParameters()


def estimate_motion(
    grey: GreyFrames,
    flow: FlowEstimator,
    alignment_steps: int,
    has_source_limit: bool,
    store: RecordStore,
    compute_key: Callable[..., str],
    context: ExecutionContext,
) -> PairMotions:
    """Return the motion of the subshot, reading from `store` the pairs that are unchanged.

    `has_source_limit` requests dense motion on every pair, because sources may be far from holes.
    `compute_key` is the stage's `Stage.compute_key`, given the content hashes of one pair.
    """
    space, pairs = grey.space, PairMotions()
    get_thumbnail = lru_cache(2 * context.threads + 4)(grey.create_thumbnail)
    shared_inputs = space.canvas, space.scale, astuple(space.tone), grey.device.name

    def process_pair(frame: int) -> None:
        hole_distance = abs(space.find_nearest_hole_frame(frame) - frame)
        is_dense = has_source_limit or hole_distance <= PARAMETERS.max_hole_distance
        inputs = [(grey.hashes[each], space.get_grid(each).window) for each in (frame, frame + 1)]
        name = f"motion-{compute_key(shared_inputs, inputs, is_dense)}"
        record = store.read_record(name)
        if record is None:
            first, second = get_thumbnail(frame), get_thumbnail(frame + 1)
            homography = estimate_camera_motion(first, second)
            camera = Warp.from_homography(_select_grid(grey, frame, homography), homography)
            motion = SeparatedMotion(camera, None, *np.zeros((2, *camera.grid.shape), np.float32))
            if is_dense:
                motion = _estimate_dense_motion(grey, flow, frame, camera, alignment_steps)
            changes = (
                _detect_changed_cells(grey, first, second, homography),
                _detect_changed_cells(grey, second, first, np.linalg.inv(homography)),
            )
            record = _create_record(motion) | {"changes": np.stack(changes)}
            store.write_record(name, record)
        pairs.grids[frame] = Grid(Window(*record["window"].tolist()), space.cell_size)
        pairs.homographies[frame], pairs.background[frame] = record["camera"], record["background"]
        pairs.evidence[frame], pairs.outliers[frame] = record["evidence"], record["outliers"]
        pairs.changes[frame] = record["changes"]
        if "foreground" in record:
            pairs.foreground[frame] = record["foreground"]

    context.run_parallel("Estimating motion", process_pair, space.frames[:-1])
    return pairs


def _select_grid(grey: GreyFrames, frame: int, homography: Homography) -> Grid:
    """Return a grid that covers that of `frame`, and that of the next frame mapped back."""
    space = grey.space
    backward = Warp.from_homography(space.get_grid(frame + 1), np.linalg.inv(homography))
    window = space.get_grid(frame).window | compute_bounding_window(backward.positions, 0)
    return Grid.from_window(window & space.canvas, space.cell_size)


def _detect_changed_cells(
    grey: GreyFrames, first: Thumbnail, second: Thumbnail, homography: Homography
) -> GridField:
    """Return `detect_change` on the canvas grid."""
    nodes = cv2.perspectiveTransform(grey.space.canvas_grid.nodes, np.linalg.inv(first.to_canvas))
    change = detect_change(first, second, homography)
    return cv2.remap(change, nodes, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)


def _estimate_dense_motion(
    grey: GreyFrames, flow: FlowEstimator, frame: int, camera: Warp, alignment_steps: int
) -> SeparatedMotion:
    keep_mask = grey.space.masks.keep.read_mask(frame, camera.grid.window)
    keep_coverage = camera.grid.downsample_image(keep_mask) / 255
    pair = grey.create_aligner(frame, frame + 1, camera, PARAMETERS.search_radius_cells)
    isolated_pair = None
    if keep_coverage.any():
        target = grey.isolate_kept_objects(frame, pair.target)
        source = grey.isolate_kept_objects(frame + 1, pair.source)
        isolated_pair = Aligner(grey.device, target, source)
    return separate_motion(flow, pair, camera, alignment_steps, keep_coverage, isolated_pair)


def _create_record(motion: SeparatedMotion) -> Record:
    record = {
        "window": np.array(motion.background.grid.window),
        "camera": motion.background.homography,
        "background": motion.background.residual,
        "evidence": motion.evidence,
        "outliers": motion.outliers,
    }
    return record | ({"foreground": motion.foreground.residual} if motion.foreground else {})
