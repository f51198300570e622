"""Whose shadow is it: the direction and the length that the frames agree on."""

import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cleanplate.engine.effects import attribution

SHAPE, FOOT = (200, 300), np.array([150, 99])
OBJECT = np.zeros(SHAPE, bool)
OBJECT[60:100, 145:156] = True  # 40 cells high


def draw_band(angle, start, end):
    direction = np.array([np.cos(angle), np.sin(angle)])
    ends = np.rint([FOOT + start * direction, FOOT + end * direction]).astype(np.int32)
    return (cv2.polylines(np.zeros(SHAPE, np.uint8), [ends], False, 1, 3) > 0) & ~OBJECT


def attribute_shadow(own, moving, is_changed=None):
    own, moving = own.astype("f"), moving.astype("f")
    is_changed = np.zeros(SHAPE, bool) if is_changed is None else is_changed
    corridor = attribution.find_corridor([attribution.collect_votes(own**2, OBJECT)], OBJECT)
    profile = attribution.measure_profile(corridor, moving, is_changed)
    return attribution.attribute_shadow(own, moving - own, moving, corridor, [profile])[0] > 0.5


@settings(max_examples=10)
@given(st.floats(0, np.pi))
def test_a_shadow_is_followed_to_its_end_and_not_across_a_gap_or_sideways(angle):
    near, far = draw_band(angle, 0, 25), draw_band(angle, 25, 60)
    others = draw_band(angle, 80, 95) | draw_band(angle + 1, 30, 70)
    own = np.where(near, 0.8, 0.15 * (far | others))
    found = attribute_shadow(own, near | far | others)
    assert found[near | far].mean() > 0.97
    assert not found[others].any()


def test_a_shadow_that_ends_under_another_figure_is_that_figures():
    band, figure = draw_band(0, 0, 70), np.zeros(SHAPE, bool)
    figure[60:100, 215:226] = True
    assert attribute_shadow(0.5 * band, band)[band].mean() > 0.97
    assert not attribute_shadow(0.5 * band, band, figure).any()
