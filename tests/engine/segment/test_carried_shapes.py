"""Shapes that follow an object or the background."""

import numpy as np
import pytest
from segment_shots import composite_layers, create_background, draw_disc

import cleanplate

SQUARE = np.array([(0, 0), (19, 0), (19, 19), (0, 19)])


def make_shape(kind, frame, x, y, name="ball"):
    points = np.add(SQUARE, (x, y)).tolist()
    return {"object": name, "frame": frame, "kind": kind, "points": points}


def find_centre(matte):
    return np.argwhere(matte > 0.5).mean(axis=0)[::-1]


def test_a_pin_stays_on_a_moving_background_and_needs_no_object():
    background = create_background((144, 320))
    plates = [np.ascontiguousarray(background[:, 5 * i : 5 * i + 256]) for i in range(7)]
    mattes = cleanplate.segment(plates, [make_shape("pin", 3, 100, 60)], first_frame=0)
    for index, matte in enumerate(mattes):
        assert find_centre(matte) == pytest.approx((109.5 - 5 * (index - 3), 69.5), abs=1)
        assert matte.sum() == pytest.approx(400, rel=0.15)


def test_a_follow_shape_moves_with_its_object_and_is_only_in_cover():
    background, red = create_background(), (220, 40, 40)
    plates = [composite_layers(background, (draw_disc(120 + 9 * i), red)) for i in range(3)]
    wake = make_shape("follow", 1, 40, 62)
    strokes = [{"object": "ball", "frame": 0, "kind": "add", "points": [(120, 72)]}, wake]
    options = {"first_frame": 0, "quality": "draft", "effects": "off"}
    for index, matte in enumerate(cleanplate.segment(plates, strokes, **options)):
        assert find_centre(matte[:, :85]) == pytest.approx((49.5 + 9 * (index - 1), 71.5), abs=2)
    assert not cleanplate.segment(plates, strokes, edge="tight", **options)[0][:, :85].any()
    with pytest.raises(cleanplate.CleanplateError, match="only the follow shape of ball"):
        cleanplate.segment(plates, [wake], **options)[0]
