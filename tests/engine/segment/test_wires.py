"""A stroke along a wire snaps to it and is tracked."""

import numpy as np
import pytest
from segment_shots import (
    RED,
    composite_layers,
    compute_iou,
    create_background,
    create_node,
    create_outline,
    draw_disc,
    render_mattes,
)

from cleanplate.engine.segment.prompts import Stroke

SHAPE = 200, 320
BACKGROUND = create_background(SHAPE, 3, (130, 150, 170))
ROWS, COLUMNS = np.indices(SHAPE)


def compute_wire_y(x, time):
    """Return the row of a sagging, swinging wire at column `x`."""
    return 60 + 0.15 * x - 0.0012 * (x - 160) ** 2 + 14 * np.sin(time / 2.5) * (0.5 + x / 320)


def draw_wire(time, y_offset=0):
    return np.clip(1.5 - np.abs(ROWS - compute_wire_y(COLUMNS, time) - y_offset), 0, 1)


def create_stroke(frame, y_offset=0):
    errors = 3, -4, 2, 4, -3
    xs = np.linspace(70, 250, 5)
    points = zip(xs.tolist(), (compute_wire_y(xs, frame) + errors + y_offset).tolist(), strict=True)
    return Stroke("wire", frame, "add", tuple(points))


@pytest.mark.parametrize("colour", [(40, 40, 45), (230, 230, 225)], ids=["dark", "bright"])
def test_a_wire_is_tracked_across_the_frame_without_its_neighbour(colour, tmp_path):
    frames = [
        composite_layers(BACKGROUND, (draw_wire(t), colour), (draw_wire(t, 25), colour))
        for t in range(12)
    ]
    node = create_node(frames, [create_stroke(4)], tmp_path, edge="cover")
    for time, matte in enumerate(render_mattes(node, "wire")):
        assert matte[draw_wire(time) > 0].mean() > 0.99
        assert not matte[np.abs(ROWS - compute_wire_y(COLUMNS, time)) > 8].any()


def test_a_wire_stops_at_its_ends_and_is_empty_while_absent(tmp_path):
    alphas = [
        draw_wire(t / 4) * (COLUMNS > 40) * (COLUMNS < 280) * (t not in (3, 4)) for t in range(7)
    ]
    frames = [composite_layers(BACKGROUND, (alpha, (40, 40, 45))) for alpha in alphas]
    actual = render_mattes(create_node(frames, [create_stroke(0)], tmp_path), "wire")
    for matte, alpha in zip(actual, alphas, strict=True):
        assert compute_iou(matte, alpha > 0.4) > 0.6
        assert not matte[:, :32].any() and not matte[:, 288:].any()


def test_a_wire_and_an_outline_of_one_object_share_a_matte(tmp_path):
    object_mask = draw_disc(160, 150, 22, SHAPE)
    frames = [
        composite_layers(BACKGROUND, (draw_wire(t), (40, 40, 45)), (object_mask, RED))
        for t in range(3)
    ]
    prompts = [create_outline("wire", 0, 160, 150, 30), create_stroke(0)]
    matte = create_node(frames, prompts, tmp_path, edge="cover").render_frame(2)
    assert matte[(draw_wire(2) > 0) | object_mask].mean() > 0.99
    assert matte.mean() < 0.1


def test_a_stroke_along_a_stripe_selects_the_striped_object(tmp_path):
    object_mask = draw_disc(160, 100, 50, SHAPE)
    frame = composite_layers(
        BACKGROUND, (object_mask, RED), (object_mask & (np.abs(ROWS - 100) < 2), (250, 250, 250))
    )
    prompt = Stroke("ball", 0, "add", ((125, 101), (195, 99)))
    assert compute_iou(create_node([frame], [prompt], tmp_path).render_frame(0), object_mask) > 0.9
