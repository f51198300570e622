"""The `auto` method: `clone` on dynamic texture, else `embed` on wires, else `propagate`."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField, Mask
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.methods.clone import CloneMethod
from cleanplate.engine.remove.methods.dynamic_texture import detect_dynamic_texture
from cleanplate.engine.remove.methods.embed import EmbedMethod
from cleanplate.engine.remove.methods.propagate import PropagateMethod
from cleanplate.engine.remove.methods.protocol import FillInputs, FillMethod


@dataclass(frozen=True)
class AutoParameters:
    """The detection of wires on a moving occluder."""

    max_wire_radius_cells: int = 3  # of a wire, or of a crossing of wires
    min_wire_length_cells: int = 14
    min_wire_cells: int = 20  # on the occluder, in one frame
    min_wire_frame_fraction: float = 0.25  # of the hole frames
    max_interior_fraction: float = 0.1  # of a hole of only wires, more than a cell from its edge
    embedded_fraction: float = 0.75  # its errors differ from propagation's, so a mix beats both


PARAMETERS = AutoParameters()


def select_method(inputs: FillInputs, context: ExecutionContext) -> FillMethod:
    """Return the method for a subshot, restricted to the parts of the hole that need it."""
    hole_frames = inputs.images.space.hole_frames
    wire_frames = [
        frame
        for frame in hole_frames
        if _find_wire_cells(inputs, frame).sum() >= PARAMETERS.min_wire_cells
    ]
    if len(wire_frames) < PARAMETERS.min_wire_frame_fraction * len(hole_frames):
        wire_frames = []
    # An actor's limbs resemble dynamic texture, so a hole of only wires is not probed.
    if not (wire_frames and all(_is_thin_hole(inputs, frame) for frame in wire_frames)):
        texture = detect_dynamic_texture(inputs, context)
        if texture.frames:
            return CloneMethod(inputs, context, texture)
    if wire_frames:
        return EmbedMethod(inputs, context, wire_frames, partial(_compute_wire_fraction, inputs))
    return PropagateMethod(inputs, context)


def _compute_wire_fraction(inputs: FillInputs, frame: int, window: Window) -> Mask:
    cells = dilate_mask(_find_wire_cells(inputs, frame), 1).astype(np.float32)
    fraction = inputs.images.space.get_grid(frame).upsample_field(cv2.blur(cells, (3, 3)), window)
    return PARAMETERS.embedded_fraction * fraction


def _find_wire_cells(inputs: FillInputs, frame: int) -> GridField:
    """Return the cells (bool) of long, thin parts of the hole that lie on a moving occluder."""
    space = inputs.images.space
    foreground = [layer.coverage[frame] for layer in inputs.layers[1:] if frame in layer.coverage]
    if space.has_keep_matte or not foreground:  # a kept object is rebuilt from its own pixels
        return np.zeros(space.get_grid(frame).shape, bool)
    coverage = space.compute_hole_coverage(frame)
    _, components, stats, _ = cv2.connectedComponentsWithStats((coverage > 0).view(np.uint8))
    labels = np.asarray(components, np.int32)
    lengths = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
    is_wire = lengths >= PARAMETERS.min_wire_length_cells
    interior = ~dilate_mask(coverage < 255, PARAMETERS.max_wire_radius_cells)
    thick_labels = labels[interior]
    is_wire[thick_labels] = False
    return np.asarray(np.any(foreground, axis=0) & (coverage > 0) & is_wire.take(labels))


def _is_thin_hole(inputs: FillInputs, frame: int) -> bool:
    coverage = inputs.images.space.compute_hole_coverage(frame)
    interior = ~dilate_mask(coverage < 255, 1)
    return bool(interior.sum() < PARAMETERS.max_interior_fraction * np.count_nonzero(coverage))
