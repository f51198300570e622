"""A box or a stroke on a thin object must not select the background round it."""

import cv2
import numpy as np
from segment_shots import (
    RED,
    composite_layers,
    create_background,
    create_key_mask,
    create_node,
    draw_disc,
    render_mattes,
)

from cleanplate.engine.segment.prompts import Box, Stroke

BACKGROUND = create_background()


def test_a_box_round_a_body_with_long_lines_excludes_the_background(tmp_path):
    body, lines = draw_disc(205, 112, 14), np.zeros(BACKGROUND.shape[:2], np.uint8)
    for end in (30, 8), (110, 8), (190, 8):
        cv2.line(lines, (205, 112), end, 1)
    frame = composite_layers(BACKGROUND, (0.3 * lines, (40, 40, 40)), (body, RED))
    (matte,) = render_mattes(create_node([frame], [Box("a", 0, 30, 8, 190, 119)], tmp_path), "a")
    is_background = cv2.dilate(lines | body, np.ones((9, 9), np.uint8)) == 0
    assert matte[body].mean() > 0.9
    assert matte[is_background].sum() < body.sum() / 2


def test_a_short_add_stroke_beside_an_object_changes_only_its_vicinity(tmp_path):
    disc = draw_disc(100, radius=30)
    prompts = [create_key_mask("a", 0, disc), Stroke("a", 0, "add", ((140, 70), (146, 74)))]
    node = create_node([composite_layers(BACKGROUND, (disc, RED))], prompts, tmp_path)
    (matte,) = render_mattes(node, "a")
    assert matte[disc].mean() > 0.98
    assert not matte[~(draw_disc(100, radius=33) | draw_disc(143, radius=16))].any()
