"""Ropes that no single SAM 2 mask contains: found in a box, and continued while tracking."""

import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cleanplate.engine.segment.keyframes.prompted_crop import Candidate
from cleanplate.engine.segment.keyframes.spread_object import _find_lines
from cleanplate.engine.segment.trackers.lines import continue_lines

SHAPE = 96, 96
BODY = cv2.circle(np.zeros(SHAPE, np.uint8), (48, 70), 14, 1, -1) > 0


def draw_line(start, end):
    return cv2.line(np.zeros(SHAPE, np.uint8), start, end, 1, 2) > 0


def make_logits(weak):
    return np.where(BODY, 8, np.where(weak, -2, -8)).astype(np.float32)


@settings(max_examples=10)
@given(st.integers(20, 76), st.integers(-3, 3))
def test_a_weak_ridge_beside_a_tracked_rope_continues_it(end_x, shift):
    rope = draw_line((48 + shift, 56), (end_x + shift, 4))
    logits = make_logits(rope)
    result = continue_lines(logits, logits, BODY | draw_line((48, 56), (end_x, 4))) > 0
    assert result[:50][rope[:50]].mean() > 0.7
    assert not (result & ~rope & ~BODY).any()


def test_a_line_that_crosses_the_rope_or_was_never_tracked_is_not_taken():
    rope, rail = draw_line((48, 56), (48, 4)), draw_line((5, 30), (90, 25))
    logits = make_logits(rope | rail)
    result = continue_lines(logits, logits, BODY | rope) > 0
    assert not result[:50, :44].any() and not result[:50, 53:].any()
    np.testing.assert_array_equal(continue_lines(logits, logits, BODY), logits)


def test_a_box_takes_the_detached_line_that_points_at_its_body():
    rope, rail = draw_line((20, 4), (35, 40)), draw_line((55, 10), (90, 14))
    candidate = Candidate(np.where(BODY | rope | rail, -1, -6).astype(np.float32), 0.5)
    lines = _find_lines([candidate], BODY, np.ones(SHAPE, bool))
    assert lines[rope].mean() > 0.7
    assert not lines[rail].any()
