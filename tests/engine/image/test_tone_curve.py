"""The tone curve against numpy."""

import numpy as np

from cleanplate.engine.image.tone import ToneCurve


def test_the_tone_curve_is_arcsinh():
    values = np.float32([-1e15, -3, -1e-3, 0, 1e-3, 0.2, 50, 1e15, np.nan])
    tone_mapped = ToneCurve(knee=0.2, black=1, contrast=2).map_values(values)
    np.testing.assert_allclose(tone_mapped, 2 * (np.arcsinh(values / 0.2) - 1), atol=1e-5)
