"""A model of a plate's grain: synthesis, and removal from propagated pixels."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import Window


@dataclass(frozen=True)
class GrainParameters:
    """How much grain a fill is assumed to retain."""

    detail_sigma: float = 1.2  # pixels: the blur that separates grain from image
    resampling_loss: float = 0.21  # of the variance of white grain, per axis, at half a pixel
    lossless_correlation: float = 0.6  # coarser grain is not attenuated by resampling


PARAMETERS = GrainParameters()


class Grain(Struct, frozen=True, dict=True):
    """Stored in solve.json under the `name=` keys. The defaults describe a plate without grain."""

    # For each colour channel: increasing pixel values, and the standard deviation at each.
    values: list[list[float]] = field(name="values", default=[])
    deviations: list[list[float]] = field(name="deviations", default=[])
    # The matrix that makes correlated channels from independent ones.
    mixing: list[list[float]] = field(name="mixing", default=[])
    # The correlation of adjacent pixels, in x and y.
    correlation: list[float] = field(name="size", default_factory=lambda: [0, 0])
    strength: float = field(name="levels", default=0)  # the median deviation, tone-mapped
    # Grain's fraction of the variance of the difference between two aligned frames.
    variance_fraction: float = field(name="share", default=0)

    def compute_deviation(self, colour: Image) -> Image:
        """Return the grain's standard deviation at each value of `colour` (..., channels)."""
        curves = zip(self.values, self.deviations, strict=True)
        channels = [np.interp(colour[..., index], *curve) for index, curve in enumerate(curves)]
        return np.stack(channels, axis=-1, dtype=np.float32)

    def synthesise_noise(self, window: Window, seed: int) -> Image:
        """Return unit-variance grain (height, width, channels) of the size of `window`."""
        border = len(self._taps[0]) // 2
        shape = (*window.expand_window(border).shape, len(self.mixing))
        white = np.random.default_rng(seed).standard_normal(shape, np.float32)
        x_taps, y_taps = self._taps
        noise = cv2.transform(cv2.sepFilter2D(white, -1, x_taps, y_taps), np.array(self.mixing))
        return noise.reshape(shape)[border:-border, border:-border]

    def compute_resampled_fraction(self, positions: Points) -> float:
        """Return the fraction of the variance that remains after sampling at a warp's positions."""
        phase = 2 * (positions[::8, ::8].reshape(-1, 2) % 1) - 1
        blur = np.square(phase).mean(axis=0)  # nodes lie halfway between pixels
        fineness = np.clip(1 - np.array(self.correlation) / PARAMETERS.lossless_correlation, 0, 1)
        return float(np.prod(1 - PARAMETERS.resampling_loss * blur * fineness))

    def remove_grain(self, colour: Image, fraction: Mask) -> Image:
        """Denoise the flat areas of `colour`, where propagated grain would visibly repeat.

        `fraction` is the fraction of the grain's variance that each pixel contains. The colour
        is unchanged where image detail masks the grain.
        """
        smooth = cv2.GaussianBlur(colour, (7, 7), PARAMETERS.detail_sigma).reshape(colour.shape)
        detail = colour - smooth
        inverse = 1 / np.maximum(self.compute_deviation(smooth[::3, ::3]), 1e-12)
        energy = np.square(detail * cv2.resize(inverse, colour.shape[1::-1]).reshape(colour.shape))
        energy = cv2.transform(energy, np.full((1, colour.shape[2]), 1 / colour.shape[2]))
        energy = cv2.GaussianBlur(energy, (9, 9), 2)
        gain = np.clip(1 - fraction * self._detail_fraction / np.maximum(energy, 1e-6), 0, 1)
        return np.asarray(smooth + gain[..., None] * detail)

    @cached_property
    def _taps(self) -> list[NDArray[np.float32]]:
        """Gaussian filters, in x and y, that give white noise the grain's `correlation`."""
        sigmas = np.linspace(0.1, 2.5, 97)[:, None]
        taps = np.exp(-0.5 * np.square(np.arange(-6, 7) / sigmas))
        taps /= np.linalg.norm(taps, axis=1, keepdims=True)
        correlations = (taps[:, 1:] * taps[:, :-1]).sum(axis=1)
        taps = taps[[np.abs(correlations - target).argmin() for target in self.correlation]]
        support = (taps > 0.003).any(axis=0) | (np.arange(-6, 7) ** 2 <= 1)
        return list(taps[:, support].astype(np.float32))

    @cached_property
    def _detail_fraction(self) -> float:
        """The fraction of the grain's variance that is finer than `detail_sigma`."""
        kernel = np.pad(np.outer(*self._taps[::-1]), 6)
        blurred = cv2.GaussianBlur(kernel, (0, 0), PARAMETERS.detail_sigma)
        return float(np.square(kernel - blurred).sum())
