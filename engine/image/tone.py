"""A tone curve for analysis, fitted to the pixels so that Remove needs no colour setting."""

from dataclasses import dataclass

import numpy as np

from cleanplate.engine.image.arrays import Image, convert_to_float

MIN_ILLUMINATION_GAIN = 0.1  # the sampling kernels use the same value


@dataclass(frozen=True)
class ToneFitParameters:
    """Tuning of ToneCurve.from_samples. A span is a difference of arcsinh(value / knee)."""

    percentiles: tuple[float, float] = 0.5, 99.5  # the ends of the span of the samples
    output_range: float = 230.0  # tone-mapped units between those ends, centred in 0 to 255
    min_span: float = 0.4  # stops the grain of a featureless plate from being amplified
    scene_linear_span: float = 3  # display and log encodings span less than this
    knee_range: tuple[float, float] = 1e-9, 1e9


PARAMETERS = ToneFitParameters()


def correct_illumination(colour: Image, relative_change: Image, black_offset: float) -> Image:
    """Return `colour + relative_change * (abs(colour) + black_offset)`.

    `black_offset` lets blacks be raised. A positive value keeps at least MIN_ILLUMINATION_GAIN of
    itself, so it never becomes negative.
    """
    magnitude: Image = np.abs(colour) + black_offset
    corrected: Image = colour + relative_change * magnitude
    lower_bound: Image = MIN_ILLUMINATION_GAIN * colour
    bounded: Image = np.maximum(corrected, lower_bound)
    return np.where(colour < 0, corrected, bounded)


@dataclass(frozen=True)
class ToneCurve:
    """`(arcsinh(value / knee) - black) * contrast`: linear below `knee` and logarithmic above."""

    knee: float
    black: float
    contrast: float

    @staticmethod
    def from_samples(samples: Image) -> "ToneCurve":
        """Return a curve that maps the finite `samples` (any shape) to about 0 to 255."""
        values: Image = convert_to_float(samples)
        is_finite = np.isfinite(values)
        values = values[is_finite].astype(np.float64)
        output_range = PARAMETERS.output_range
        if not values.any():
            return ToneCurve(1.0, 0.0, output_range)
        non_zero: Image = values[values != 0]
        magnitudes: Image = np.abs(non_zero)
        knee = float(np.median(magnitudes).clip(*PARAMETERS.knee_range))
        compressed: Image = np.arcsinh(values / knee)
        low, high = map(float, np.percentile(compressed, PARAMETERS.percentiles))
        span = max(high - low, PARAMETERS.min_span)
        return ToneCurve(knee, (low + high - span * 255 / output_range) / 2, output_range / span)

    @property
    def is_scene_linear(self) -> bool:
        """Whether the samples reach many times their median, as only scene-linear values do."""
        return self.contrast < PARAMETERS.output_range / PARAMETERS.scene_linear_span

    def map_values(self, values: Image) -> Image:
        """Return the curve at float `values`, as float32 of the same shape, unclipped."""
        # This is arcsinh; np.arcsinh is five times slower without AVX-512.
        magnitude: Image = np.multiply(values, 1 / self.knee, dtype=np.float32)
        np.abs(magnitude, out=magnitude)
        np.minimum(magnitude, 1e18, out=magnitude)  # its square must fit in float32
        tone_mapped: Image = magnitude * magnitude
        tone_mapped += 1
        np.sqrt(tone_mapped, out=tone_mapped)
        tone_mapped += magnitude
        np.log(tone_mapped, out=tone_mapped)
        np.copysign(tone_mapped, values, out=tone_mapped)
        tone_mapped -= self.black
        tone_mapped *= self.contrast
        return tone_mapped

    def unmap_values(self, tone_mapped: Image) -> Image:
        """The inverse of `map_values`."""
        return np.asarray(self.knee * np.sinh(tone_mapped / self.contrast + self.black), np.float32)

    def compute_slope(self, values: Image) -> Image:
        """Return the derivative of the curve at `values`, as float32."""
        squared: Image = np.square(values) + self.knee**2
        return np.asarray(self.contrast / np.sqrt(squared), np.float32)
