"""The planes stage: track the surfaces that the artist has outlined, and impose their motion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Points
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.plane_track import draw_outline, track_plane
from cleanplate.engine.motion.rigid_parts import RigidLayer
from cleanplate.engine.motion.view_stack import ViewStack
from cleanplate.engine.motion.warp import Homography, create_canvas_matrix
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.inputs import Plane
from cleanplate.engine.remove.results import DIRECTIONS, PairMotions
from cleanplate.engine.storage.scratch import ScratchFile


class TrackedPlane(NamedTuple):
    """A plane in working pixels."""

    outline: Points  # (count, 2), on the frame on which it was drawn
    homographies: dict[int, Homography]  # from that frame to each frame

    def map_outline(self, frame: int) -> Points:
        """Return the outline on `frame`."""
        return cv2.perspectiveTransform(self.outline[None], self.homographies[frame]).reshape(-1, 2)

    def create_layer(self, views: ViewStack) -> RigidLayer:
        """Return the plane as a layer of the target of `views`."""
        to_views = np.array([self.homographies[views.frame + t] for t in views.times.tolist()])
        from_target = np.linalg.solve(to_views[0], views.to_frames[0])
        warps = np.linalg.solve(views.to_frames, to_views @ from_target)
        alpha = draw_outline(self.map_outline(views.frame), views.window)
        return RigidLayer(warps, np.ones(len(warps)), np.ones(len(warps), bool), alpha)


def track_planes(
    planes: Sequence[Plane], grey: GreyFrames, pairs: PairMotions, context: ExecutionContext
) -> list[TrackedPlane]:
    """Return `planes`, tracked through all frames of `grey`."""
    frames, to_canvas = grey.space.frames, create_canvas_matrix(0, 0, grey.space.scale)
    from_canvas = np.linalg.inv(to_canvas)

    def track_outline(plane: Plane) -> TrackedPlane:
        outline = cv2.perspectiveTransform(np.array([plane.points], np.float32), from_canvas)[0]
        homographies = {plane.frame: np.eye(3)}
        for direction in DIRECTIONS:
            path = range(plane.frame, frames.stop if direction > 0 else frames.start - 1, direction)
            steps = [
                np.linalg.matrix_power(pairs.homographies[min(frame, frame + direction)], direction)
                for frame in path[:-1]
            ]
            steps = [from_canvas @ step @ to_canvas for step in steps]
            track = track_plane(grey.images.__getitem__, outline, path, steps)
            for frame, homography in zip(path[1:], track, strict=True):
                context.check_cancelled()
                homographies[frame] = homography
        return TrackedPlane(outline, homographies)

    return list(context.map_parallel("Tracking planes", track_outline, planes))


def impose_planes(pairs: PairMotions, planes: Sequence[TrackedPlane], scale: int) -> PairMotions:
    """Return `pairs` with the motion of `planes` as the background's, inside their outlines."""
    if not planes:
        return pairs
    background, evidence, outliers = ScratchFile(), ScratchFile(), ScratchFile()
    to_canvas = create_canvas_matrix(0, 0, scale)
    for frame, grid in pairs.grids.items():
        residual, covered = pairs.background[frame], np.zeros(grid.shape, bool)
        for plane in planes:
            first, second = (to_canvas @ plane.homographies[each] for each in (frame, frame + 1))
            step = np.linalg.solve(pairs.homographies[frame], second @ np.linalg.inv(first))
            inside = _find_cells(plane.map_outline(frame), grid, scale)
            residual[inside] = (cv2.perspectiveTransform(grid.nodes, step) - grid.nodes)[inside]
            covered |= inside
        background[frame] = residual
        evidence[frame] = np.where(covered, np.float32(-1), pairs.evidence[frame])
        outliers[frame] = pairs.outliers[frame] * ~covered
    return replace(pairs, background=background, evidence=evidence, outliers=outliers)


def _find_cells(outline: Points, grid: Grid, scale: int) -> Points:
    """Return the cells (bool) of `grid` that `outline`, in working pixels, touches."""
    coverage = draw_outline(outline, Window(*(length // scale for length in grid.window)))
    return cv2.resize(coverage, grid.size, interpolation=cv2.INTER_AREA) > 0
