"""The strokes format."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.prompts import Stroke
from cleanplate.errors import CleanplateError
from cleanplate.plugin.strokes import Drawing, parse_strokes

STROKE = {"object": "boom", "frame": 1010, "kind": "add", "points": [[10, 20], [90.5, 25]]}
PLATE = {"size": [1920, 1080], "pixel_aspect": 1, "first_frame": 1001, "last_frame": 1100}


def build_shot(frames=range(1001, 1101), size=(1920, 1080), overscan=0, aspect=1.0):
    display = Window(overscan, overscan, *size)
    return Shot(None, frames, display.expand_window(overscan), display, aspect)


def map_stroke(shot, plate=PLATE):
    return parse_strokes(
        {"version": 1, **plate, "strokes": [STROKE | {"radius": 8}]}
    ).map_to_canvas(shot)[0]


def test_strokes_map_to_a_proxy_with_overscan_that_counts_from_zero():
    stroke = map_stroke(build_shot(range(100), (960, 540), overscan=16))
    assert stroke == Stroke("boom", 9, "add", ((20.75, 25.75), (61.0, 28.25)), 4)


def test_strokes_keep_their_frames_on_a_trimmed_plate():
    assert map_stroke(build_shot(range(1005, 1050))).frame == 1010


@pytest.mark.parametrize(
    ("first_frame", "last_frame", "frames", "expected_frame", "is_uncertain"),
    [
        (1001, None, range(993, 1109), 1010, True),  # handles
        (1001, None, range(1005, 1050), 1010, True),  # trimmed
        (1001, None, range(1, 1501), 10, True),  # a long movie
        (1001, None, range(100), 9, False),
        (1001, 1100, range(993, 1109), 1010, False),
        (1001, 1100, range(1020, 1050), 1010, True),  # trimmed beyond the stroke
        (1001, 1100, range(1, 117), 10, True),
    ],
)
def test_strokes_move_only_with_a_renumbered_plate(
    first_frame, last_frame, frames, expected_frame, is_uncertain
):
    document = {"first_frame": first_frame, "last_frame": last_frame, "strokes": [STROKE]}
    warnings = []
    (stroke,) = parse_strokes(document).map_to_canvas(build_shot(frames), warnings.append)
    assert (stroke.frame, bool(warnings)) == (expected_frame, is_uncertain)


@pytest.mark.parametrize(
    "change",
    [
        {"frame": "01010", "points": [["10", " 20"], ["90.5", "2.5e1"]], "radius": ""},
        {"frame": 1010.0, "points": ((10, 20), (90.5, 25)), "radius": None},
        {"frame": np.int64(1010), "points": np.float32(STROKE["points"]), "kind": np.str_("add")},
        {"comment": "the near end", "_author": "kim"},
    ],
)
def test_other_spellings_of_a_stroke_are_equal(change):
    expected = Stroke("boom", 1010, "add", ((10, 20), (90.5, 25)), 0)
    assert parse_strokes([STROKE | change]).strokes == (expected,)


def test_a_squeezed_plate_matches_its_unsqueezed_proxy_and_a_crop_does_not():
    assert map_stroke(build_shot(size=(1920, 540)), PLATE | {"pixel_aspect": 2}).points[0] == (
        10,
        9.75,
    )
    with pytest.raises(CleanplateError, match="has another shape"):
        map_stroke(build_shot(size=(1920, 800)))


def test_an_accent_is_the_same_however_it_was_typed():
    assert parse_strokes([STROKE | {"object": "Stu\u0308tze"}]).strokes[0].object == "St\u00fctze"


numbers = st.integers(-4000, 4000).map(lambda quarters: quarters / 4)
strokes = st.builds(
    Stroke,
    st.sampled_from(["boom", "Stütze 2", 'a "b" [c] $d']),
    st.integers(1001, 1100),
    st.sampled_from(["outline", "add", "subtract"]),
    st.lists(st.tuples(numbers, numbers), min_size=3, max_size=6).map(tuple),
    numbers.map(abs),
)


@given(st.lists(strokes, max_size=4), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_strokes_round_trip_in_any_unicode_encoding(expected, encoding):
    shot = build_shot(overscan=8)
    text = Drawing.from_canvas(expected, shot).to_json()
    assert parse_strokes(text.encode(encoding)).map_to_canvas(shot) == tuple(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "erase"}, "kind cannot be 'erase'"),
        ({"kind": "outline"}, "an outline needs three"),
        ({"frame": 10.5}, "frame cannot be 10.5"),
        ({"frame": None}, '"frame" is missing'),
        ({"points": [10, 20]}, "points cannot hold 10: give pairs"),
        ({"points": [[float("nan"), 1]]}, "points cannot hold nan"),
        ({"object": "a,b"}, "no comma"),
        ({"radius": -1}, "radius cannot be -1"),
        ({"radius": True}, "radius cannot be True"),
        ({"raduis": 4}, "no field named 'raduis': use object, frame, kind, points, radius"),
    ],
)
def test_a_bad_stroke_is_named(change, message):
    with pytest.raises(CleanplateError, match=f"stroke 2: .*{message}"):
        parse_strokes(json.dumps({"version": 1, "strokes": [STROKE, STROKE | change]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2, "planes": []}', "newer Cleanplate"),
        ('{"Size": [4, 4], "strokes": []}', "no field named 'Size'"),
        ('{"size": [4, 0], "strokes": []}', "size cannot hold 0"),
        ('{"version": 1,\n"strokes": [}', "line 2"),
        ('{"strokes": [], "strokes": []}', "given twice"),
        ("{}", '"strokes" is missing'),
    ],
)
def test_a_bad_file_is_named(text, message):
    with pytest.raises(CleanplateError, match=message):
        parse_strokes(text)
