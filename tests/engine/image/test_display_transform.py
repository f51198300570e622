"""Colour space names, and the sRGB values that they give."""

import numpy as np
import pytest

from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.errors import CleanplateError

# 18% grey in each encoding. For PQ and HLG, 18 nits on a scale where 100 nits is 1.
LINEAR, ACESCCT, SRGB = 0.18, 0.41359, 0.46136
GREY_BY_COLORSPACE = {
    "ofx_scene_linear": LINEAR,
    "ofx_scene_log": ACESCCT,
    "ofx_display_sdr": SRGB,
    "ofx_display_hdr": 0.34797,
    "ofx_raw": SRGB,
    "ACEScc": ACESCCT,
    "ACEScct": ACESCCT,
    "rec2100_pq_display": 0.34797,
    "st2084_p3d65_display": 0.34797,
    "rec2100_hlg_display": 0.32476,
    **dict.fromkeys(
        ["ACES2065-1", "ACEScg", "lin_p3d65", "lin_rec2020", "lin_rec709_srgb"], LINEAR
    ),
    **dict.fromkeys(["aces_interchange", "scene_linear"], LINEAR),
    **dict.fromkeys(["color_timing", "compositing_log", "matte_paint"], ACESCCT),
    # SDR video and data pass through unchanged.
    **dict.fromkeys(["srgb_display", "displayp3_display", "p3d65_display", "p3d60_display"], SRGB),
    **dict.fromkeys(["rec1886_rec709_display", "rec1886_rec2020_display", "p3_dci_display"], SRGB),
    **dict.fromkeys(["g18_rec709_tx", "g22_ap1_tx", "g22_rec709_tx", "g24_rec709_tx"], SRGB),
    **dict.fromkeys(["srgb_encoded_ap1_tx", "srgb_encoded_p3d65_tx", "srgb_tx"], SRGB),
    **dict.fromkeys(["Raw", "data", "color_picking", "texture_paint"], SRGB),
    **dict.fromkeys(["CIE-XYZ-D65", "cie_xyz_d65_interchange"], (0.17108, 0.18, 0.19603)),
}


@pytest.fixture(autouse=True)
def _use_no_ocio_config(monkeypatch):
    monkeypatch.delenv("OCIO", raising=False)


@pytest.mark.parametrize(("colorspace", "grey"), GREY_BY_COLORSPACE.items())
def test_mid_grey_in_each_openfx_colour_space_becomes_srgb_118(colorspace, grey):
    transform, image = DisplayTransform(colorspace), np.full((4, 4, 3), grey, np.float32)
    assert transform(image, transform.is_display_referred(image)) == pytest.approx(118, abs=1)


def test_an_unknown_name_is_refused():
    with pytest.raises(CleanplateError, match="no colour space named 'ofx_scene'"):
        DisplayTransform("ofx_scene")
