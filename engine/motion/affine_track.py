"""Track a template through a view stack, with one affine warp for each view."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cleanplate.cl_kernels.ops import stack
from cleanplate.cl_kernels.ops.stack import Array, Template
from cleanplate.engine.motion.view_stack import ViewStack
from cleanplate.engine.motion.warp import Homography


@dataclass(frozen=True)
class TrackParameters:
    """Lengths are in working pixels. A mismatch is from 0 to 1, a visibility a fraction."""

    masked_mismatch: float = 0.5  # assumed for a point that a view does not show
    max_mismatch: float = 0.45  # of a view that is used
    good_mismatch: float = 0.27  # below it, a view is not searched again
    min_visibility: float = 0.12
    max_failures: int = 2  # consecutive views that are unmasked there but lack the template
    search_points: int = 48
    search_step: float = 3.0
    unpredicted_radius: int = 30  # of the search while the velocity is unknown
    predicted_radius: int = 15
    repeat_radius: int = 9  # of a search that starts from a complete track
    target_radius: int = 6
    min_search_gain: float = 0.02  # for which an invisible view is refined
    rotation_steps: tuple[float, ...] = 0, -2.5, 2.5, -5.5, 5.5  # at the template's radius
    min_rotation_radius: float = 24.0
    distance_penalty: float = 0.06  # the mismatch that the edge of a search adds
    lever: float = 32.0  # the distance at which the linear part is expressed as a displacement
    rigidity: float = 1.0  # the prior of the linear part, in squared gradient for each point
    inertia: float = 5.0  # likewise, of a constant velocity
    acceleration_scale: float = 2.0  # at which that prior is halved
    over_relaxation: float = 1.3  # central differences and robust weights shorten each step


PARAMETERS = TrackParameters()


class Track(NamedTuple):
    """A template's warp to each view, and how well it fits there."""

    warps: Homography  # (views, 3, 3), in stabilised coordinates
    mismatches: Array  # the mean over the visible points
    visibilities: Array  # the fraction of the points that are visible

    @property
    def qualities(self) -> Array:
        """Each view's reliability, from 0 to 1. The target's is 1."""
        fit: Array = np.clip((PARAMETERS.max_mismatch - self.mismatches) * 5, 0, 1)
        qualities: Array = fit * np.clip(self.visibilities / PARAMETERS.min_visibility - 0.6, 0, 1)
        qualities[0] = 1
        return qualities

    def fits_view(self, index: int, max_mismatch: float) -> bool:
        """Return whether view `index` shows the template with less than `max_mismatch`."""
        is_visible = self.visibilities[index] > PARAMETERS.min_visibility
        return bool(is_visible and self.mismatches[index] < max_mismatch)

    def compute_cost(self, index: int) -> float:
        """Return the mismatch of view `index` relative to that of an invisible template."""
        excess = float(self.mismatches[index]) - PARAMETERS.masked_mismatch
        return excess * float(self.visibilities[index])


def start_track(views: ViewStack, template: Template) -> Track:
    """Return the track of a `template` that was cut from the target."""
    count = len(views.times)
    track = Track(views.create_identity_warps(), np.ones(count), np.zeros(count))
    _search_outwards(views, template, track, is_new=True)
    return track


def update_track(views: ViewStack, template: Template, warps: Homography) -> Track:
    """Return the track of `template` from approximate `warps`. The target's warp changes too."""
    indices = np.arange(len(views.times))
    track = _refine_warps(views, indices, template, warps, 1)
    warp, _ = _search_warp(views, 0, template, track.warps[0], PARAMETERS.target_radius, True)
    _try_warp(views, 0, template, warp, track)
    _search_outwards(views, template, track, is_new=False)
    return _refine_warps(views, indices, template, track.warps, 3, is_joint=True)


def _search_outwards(views: ViewStack, template: Template, track: Track, is_new: bool) -> None:
    """Search, in place, each view that fits badly, from its neighbour towards the target."""
    for direction in -1, 1:
        found, failure_count = [0], 0
        for index in np.flatnonzero(views.times * direction > 0).tolist():
            if not track.fits_view(index, PARAMETERS.good_mismatch):
                _search_view(views, index, template, track, found, is_new)
            if track.fits_view(index, PARAMETERS.max_mismatch):
                found, failure_count = [*found, index], 0
            elif track.visibilities[index] > 0.5:
                failure_count += 1
                if failure_count == PARAMETERS.max_failures:
                    break


def _search_view(
    views: ViewStack, index: int, template: Template, track: Track, found: list[int], is_new: bool
) -> None:
    """Search view `index`, in place, around the extrapolation of the views `found`."""
    times, last, earlier = views.times, found[-1], found[max(-3, -len(found))]
    prediction = track.warps[last].copy()
    if last == earlier:
        radius = PARAMETERS.unpredicted_radius if is_new else PARAMETERS.predicted_radius
        warp, cost = _search_first_step(views, index, template, prediction, radius)
    else:
        travel: Array = (prediction - track.warps[earlier]) @ _compute_centre(template)
        prediction[:, 2] += travel * (times[index] - times[last]) / (times[last] - times[earlier])
        radius = PARAMETERS.predicted_radius if is_new else PARAMETERS.repeat_radius
        warp, cost = _search_warp(views, index, template, prediction, radius, not is_new)
    is_visible = track.visibilities[index] > PARAMETERS.min_visibility
    max_cost = PARAMETERS.masked_mismatch + min(track.compute_cost(index), 0)
    if is_new or cost < max_cost - PARAMETERS.min_search_gain * (not is_visible):
        _try_warp(views, index, template, warp, track, is_forced=is_new)
    elif not is_visible:
        track.warps[index] = prediction


def _compute_centre(template: Template) -> Array:
    """Return the homogeneous mean of the points."""
    return np.array([*template.points.mean(axis=0), 1.0])


def _search_first_step(
    views: ViewStack, index: int, template: Template, warp: Homography, radius: int
) -> tuple[Homography, float]:
    """Search around the positions of something at rest in the scene, and on the screen."""
    centre = _compute_centre(template)
    on_screen: Array = np.linalg.solve(views.to_frames[index], views.to_frames[0] @ centre)
    shift: Array = on_screen / on_screen[2] - centre
    predictions = [warp]
    if np.abs(shift).max() > radius / 2:
        predictions.append(warp + np.outer(shift, [0, 0, 1]))
    results = [_search_warp(views, index, template, each, radius, False) for each in predictions]
    return min(results, key=lambda result: result[1])


def _try_warp(
    views: ViewStack,
    index: int,
    template: Template,
    warp: Homography,
    track: Track,
    is_forced: bool = False,
) -> None:
    """Refine `warp`, and store it in `track` if it fits view `index` better or `is_forced`."""
    trial = _refine_warps(views, np.array([index]), template, warp[None], 2)
    if is_forced or trial.compute_cost(0) < track.compute_cost(index):
        for values, trial_values in zip(track, trial, strict=True):
            values[index] = trial_values[0]


@lru_cache
def _list_search_offsets(radius: int, rotates: bool) -> tuple[Array, Array, Array, Array]:
    """Return the rotation, y, x and relative distance of each candidate of a search."""
    steps = np.arange(-radius, radius + 1, min(PARAMETERS.search_step, radius / 3))
    rotations = PARAMETERS.rotation_steps if rotates else (0,)
    rotation, y, x = (axis.ravel() for axis in np.meshgrid(rotations, steps, steps, indexing="ij"))
    distance: Array = np.sqrt(x * x + y * y + 2 * rotation * rotation)
    return rotation, y, x, distance / max(radius, PARAMETERS.predicted_radius)


def _search_warp(
    views: ViewStack, index: int, template: Template, warp: Homography, radius: int, rotates: bool
) -> tuple[Homography, float]:
    """Return the best of the translations and small rotations of `warp`, and its cost."""
    template = Template(*(values[: PARAMETERS.search_points] for values in template))
    centre_x, centre_y = centre = template.points.mean(axis=0)
    count, deviations = len(template.points), template.points - centre
    extent = max(float(np.linalg.norm(deviations)) / count**0.5, 1)
    rotates = rotates and extent > PARAMETERS.min_rotation_radius
    rotation, y, x, distance = _list_search_offsets(radius, rotates)
    turn: Array = warp[:2, :2] @ np.array([[0, -1, centre_y], [1, 0, -centre_x]]) / extent
    candidates: Array = warp[:2] + np.multiply.outer(rotation, turn)
    candidates[:, 0, 2] += x
    candidates[:, 1, 2] += y
    scores = stack.score_warps(views.following_camera, index, template, candidates)
    mismatch, visibility = scores.T / count
    costs: Array = mismatch + PARAMETERS.masked_mismatch * (1 - visibility)
    costs += PARAMETERS.distance_penalty * max(visibility.max(), 0.2) * distance
    best = int(costs.argmin())
    return np.vstack([candidates[best], [0, 0, 1]]), float(costs[best])


def _refine_warps(
    views: ViewStack,
    indices: Array,
    template: Template,
    warps: Homography,
    step_count: int,
    is_joint: bool = False,
) -> Track:
    """Return the track of views `indices` after `step_count` Gauss-Newton steps.

    With `is_joint`, `indices` lists every view, and a prior of constant velocity links them. It
    determines what the image cannot, such as the motion of a pole along itself.
    """
    count, lever, warps = len(template.points), PARAMETERS.lever, warps.copy()
    centre_x, centre_y = template.points.mean(axis=0)
    denormalise = np.array([[lever, 0, centre_x], [0, lever, centre_y], [0, 0, 1]])
    normalise = np.linalg.inv(denormalise)
    basis: Array = (np.c_[template.points, np.ones(count)] @ normalise.T).astype(np.float32)
    products: Array = np.einsum("ni,nj->nij", basis, basis).reshape(count, 9)
    rigidity: Array = np.array([1, 1, 0, 1, 1, 0]) * count * PARAMETERS.rigidity
    for step in range(step_count + 1):
        terms = stack.linearise_points(views.following_camera, indices, template, warps)
        terms = terms.transpose(0, 2, 1)
        mismatch, visible_count = terms[:, 5:7].sum(axis=2).T
        track = Track(warps, mismatch / np.maximum(visible_count, 1), visible_count / count)
        if step == step_count:
            break
        blocks: Array = (terms[:, :3] @ products).reshape(-1, 3, 3, 3)
        blocks = blocks[:, [[0, 2], [2, 1]]].transpose(0, 1, 3, 2, 4)
        hessians: Array = blocks.reshape(-1, 6, 6) + np.diag(rigidity + count)
        state: Array = ((warps - np.eye(3)) @ denormalise)[:, :2].reshape(-1, 6)
        gradients: Array = (terms[:, 3:5] @ basis).reshape(-1, 6) - rigidity * state
        if is_joint:
            update = _solve_jointly(views.times, track, state, hessians / count, gradients / count)
        else:
            update = np.linalg.solve(hessians, gradients[..., None])
        warps[:, :2] += PARAMETERS.over_relaxation * update.reshape(-1, 2, 3) @ normalise
    return track


def _solve_jointly(
    times: Array, track: Track, state: Array, hessians: Array, gradients: Array
) -> Array:
    """Return the update of `state` (views, 6), with a robust penalty on its acceleration."""
    order = np.flatnonzero(track.qualities)
    order = order[np.argsort(times[order])]
    sorted_times, view_count = times[order], len(times)
    velocity: Array = np.diff(np.eye(view_count)[order], axis=0) / np.diff(sorted_times)[:, None]
    durations: Array = (sorted_times[2:] - sorted_times[:-2]) / 2
    operator: Array = np.diff(velocity, axis=0) / np.sqrt(durations)[:, None]
    acceleration: Array = operator @ state
    weights: Array = 1 + np.square(acceleration / PARAMETERS.acceleration_scale)
    weights = PARAMETERS.inertia / weights
    system = np.zeros((view_count, 6, view_count, 6))
    system[range(view_count), :, range(view_count)] = hessians
    system[:, range(6), :, range(6)] += np.einsum("ki,kp,kj->pij", operator, weights, operator)
    right_hand_side: Array = gradients - operator.T @ (weights * acceleration)
    return np.linalg.solve(system.reshape(6 * view_count, -1), right_hand_side.ravel())
