"""The count of changed pixels, for one pixel in each pair of formats."""

from types import SimpleNamespace

import numpy as np
import pytest

from cleanplate.plugin.report.comparison import count_changed_outside

# Depth, dtype, and whether alpha is straight.
PNG, PNG_16 = ("8", "u1", True), ("16", "u2", True)
HALF_EXR, FLOAT_EXR = ("half", "f2", False), ("float", "f4", False)
CASES = {
    "rounded": (FLOAT_EXR, [0.301] * 3, PNG, [77] * 3, 0),
    "one code off": (FLOAT_EXR, [0.301] * 3, PNG, [76] * 3, 1),
    "super-white clipped": (FLOAT_EXR, [1.02, 1, 1], PNG_16, [65535] * 3, 1),
    "NaN kept": (FLOAT_EXR, [np.nan, np.inf, 0.1], HALF_EXR, [np.nan, np.inf, 0.1], 0),
    "NaN replaced": (FLOAT_EXR, [np.nan, 0, 0], HALF_EXR, [0, 0, 0], 1),
    "infinity introduced": (FLOAT_EXR, [1e6, 0, 0], HALF_EXR, [np.inf, 0, 0], 1),
    "grey as RGB": (PNG, [51], HALF_EXR, [0.2] * 3, 0),
    "premultiplied": (PNG, [255, 0, 0, 51], HALF_EXR, [0.2, 0, 0, 0.2], 0),
    "not premultiplied": (PNG, [255, 0, 0, 51], HALF_EXR, [1, 0, 0, 0.2], 1),
    "unpremultiplied": (FLOAT_EXR, [0.1, 0, 0, 0.4], PNG, [64, 0, 0, 102], 0),
    "emission lost": (FLOAT_EXR, [0.8, 0, 0, 0.4], PNG, [255, 0, 0, 102], 1),
    "alpha dropped": (PNG, [255, 0, 0, 51], PNG, [255, 0, 0], 1),
    "unused alpha made opaque": (PNG, [51, 0, 0, 0], PNG, [51, 0, 0, 255], 0),
    "unused alpha hides colour": (FLOAT_EXR, [0.2, 0, 0, 0], PNG, [51, 0, 0, 0], 1),
    "unused alpha multiplied in": (PNG, [51, 0, 0, 0], HALF_EXR, [0, 0, 0, 0], 1),
}


def create_pixel(pixel_format, values):
    depth, dtype, is_straight = pixel_format
    source = SimpleNamespace(
        depth=depth, has_straight_alpha=is_straight, is_exact=True, chroma_step=(1, 1)
    )
    return np.array([[values]], dtype), source


@pytest.mark.parametrize("case", CASES)
def test_only_the_rounding_of_the_output_format_is_allowed(case):
    plate_format, plate_values, output_format, output_values, expected = CASES[case]
    plate_image, plate = create_pixel(plate_format, plate_values)
    output_image, output = create_pixel(output_format, output_values)
    for is_hole in False, True:
        hole = np.full((1, 1), is_hole, np.uint8)
        count = count_changed_outside(plate_image, output_image, hole, plate, output, False)
        assert count == (0 if is_hole else expected)
