"""Photo-consistency over a stack of tone-mapped views of one scene."""

from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray, KernelArgument
from cleanplate.cl_kernels.ops.common import FLOAT, INT, INT4, Rect

MAX_VIEWS = 32  # as in stack.cl
_STACK_LAYOUT = Struct("2i 2i i f")
type Array = NDArray[Any]


class DeviceStack(NamedTuple):
    """The views in device memory. Create it with `upload_stack`."""

    device: Device
    arguments: tuple[KernelArgument, ...]


class Views(NamedTuple):
    """View 0 is the target frame; the others follow in order of their distance from it."""

    cameras: Array  # (views, 3, 3): from the target's window to each image
    residuals: Array  # (views, rows, columns, 2): the background's motion before `cameras`
    offsets: Array  # (views, 3): added to each image's colours
    times: Array  # (views,): frames after the target


class Template(NamedTuple):
    """Points of a layer, in the target's window."""

    points: Array  # float32 (count, 2)
    colours: Array  # float32 (count, 4): RGB and the tolerance


class Consensus(NamedTuple):
    """The colour on which most views agree. All arrays cover one window."""

    weights: Array  # (views, height, width): for blending the views, not normalised
    colour: Array  # (height, width, 3)
    votes: Array  # the weight of the views that agree with `colour`
    estimate_votes: Array  # the weight of those that agree with the estimate
    total_votes: Array


def upload_stack(
    device: Device, images: DeviceArray, views: Views, tolerance: float
) -> DeviceStack:
    """Return the stack of `images`: uint8 (views, height, width, 4), RGB and a feathered mask.

    Two colours that differ by `tolerance` in each channel have a mismatch of 0.5.
    """
    view_count, height, width, _ = images.shape
    if view_count > MAX_VIEWS:
        raise ValueError(f"a stack has at most {MAX_VIEWS} views, not {view_count}")
    records = np.zeros((view_count, 5, 4), np.float32)
    records[:, :3, :3], records[:, 3, :3] = views.cameras, views.offsets
    records[:, 4, 0] = views.times
    _, row_count, column_count, _ = views.residuals.shape
    layout = _STACK_LAYOUT.pack(width, height, column_count, row_count, view_count, tolerance)
    residuals = device.upload_array(views.residuals, np.float32)
    return DeviceStack(device, (images, device.upload_array(records), residuals, layout))


def score_warps(stack: DeviceStack, index: int, template: Template, warps: Array) -> Array:
    """Return (count, 2): the mismatch and the number of the points that view `index` shows.

    Both are sums over `template`, under each of the affine `warps` (count, 2, 3).
    """
    device = stack.device
    scores = device.allocate_array((len(warps), 2))
    device.launch_kernel(
        "score_warps",
        (len(warps),),
        *(*stack.arguments, INT.pack(index), *map(device.upload_array, template)),
        *(INT.pack(len(template.points)), device.upload_array(warps, np.float32), scores),
    )
    return device.download_array(scores)


def linearise_points(stack: DeviceStack, indices: Array, template: Template, warps: Array) -> Array:
    """Return (views, points, 8): the Gauss-Newton terms of views `indices` under `warps`.

    With g a view's gradient and d the template minus the view, they are the robustly weighted
    gx gx, gy gy, gx gy, gx d and gy d, then the mismatch, 1 and 0. All are 0 if masked.
    """
    device = stack.device
    terms = device.allocate_array((len(indices), len(template.points), 8))
    device.launch_kernel(
        "linearise_points",
        terms.shape[1::-1],
        *(*stack.arguments, device.upload_array(indices, np.int32)),
        *(*map(device.upload_array, template), _upload_warps(device, warps), terms),
    )
    return device.download_array(terms)


def measure_consistency(
    stack: DeviceStack, warps: Array, qualities: Array, lattice: Rect, active: Array
) -> tuple[Array, Array]:
    """Return each pixel's reference colour and mismatch sums, both (height, width, 4).

    The pixels are those of `active` (bool). `lattice` is the x and y of its corner, the distance
    between its pixels, and the first view to use. The reference is the first view that shows the
    pixel under `warps` (views, 3, 3). Its colour is averaged with the views that agree, and its
    last channel is the tolerance, or 0 if there is none. The sums are its weighted mismatch with
    the other views and their weight, first under `warps`, then as background.
    Views are weighted by `qualities` and by their proximity to the reference in time.
    """
    device, (height, width) = stack.device, active.shape
    references, sums = (device.allocate_array((height, width, 4)) for _ in range(2))
    device.launch_kernel(
        "measure_consistency",
        (width, height),
        *(*stack.arguments, _upload_warps(device, warps)),
        *(
            device.upload_array(qualities, np.float32),
            INT4.pack(*lattice),
            device.upload_array(active, np.uint8),
        ),
        *(references, sums),
    )
    return device.download_array(references), device.download_array(sums)


def filter_by_colour(
    device: Device, guide: Array, values: Array, steps: tuple[int, ...], tolerance: float
) -> Array:
    """Return `values` (height, width, 2), averaged over pixels of a similar colour in `guide`.

    Each of `steps` is a pass of 5 x 5 taps that far apart. `guide` is (height, width, 4), and its
    pixels whose last channel is 0 are ignored.
    """
    colours, result = (device.upload_array(array, np.float32) for array in (guide, values))
    for step in steps:
        source, result = result, device.allocate_array(values.shape)
        scalars = INT.pack(step), FLOAT.pack(tolerance)
        device.launch_kernel(
            "filter_by_colour", values.shape[1::-1], colours, source, *scalars, result
        )
    return device.download_array(result)


def find_consensus(
    stack: DeviceStack, warps: Array | None, window: Rect, priors: Array, estimate: Array
) -> Consensus:
    """Return the consensus under `warps` (views, 3, 3), or under the background's motion if None.

    `priors` (views, height, width) weights each sample. `estimate` is (height, width, 4).
    """
    device, shape = stack.device, priors.shape[1:]
    weights = device.upload_array(priors, np.float32)
    colours, votes = device.allocate_array((*shape, 4)), device.allocate_array((*shape, 2))
    device.launch_kernel(
        "find_consensus",
        shape[::-1],
        *(*stack.arguments, None if warps is None else _upload_warps(device, warps)),
        *(INT4.pack(*window), device.upload_array(estimate, np.float32), weights, colours, votes),
    )
    mode, sums = device.download_array(colours), device.download_array(votes)
    return Consensus(
        device.download_array(weights), mode[..., :3], mode[..., 3], sums[..., 0], sums[..., 1]
    )


def _upload_warps(device: Device, warps: Array) -> DeviceArray:
    rows = np.zeros((len(warps), 3, 4), np.float32)
    rows[..., :3] = warps
    return device.upload_array(rows)
