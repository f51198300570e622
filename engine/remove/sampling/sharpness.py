"""Match each source's focus and motion blur to the target's, with a filter fitted on the ring."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.ops.sample import filter_sharpness
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.remove.frame_cache import SourceImage
from cleanplate.engine.remove.results import SourceMap
from cleanplate.engine.remove.sampling.region import FillRegion

_AXES = np.array([[1, 0], [0, 1], [1, 1], [1, -1]], np.int32)


@dataclass(frozen=True)
class SharpnessParameters:
    """When a filter is fitted and applied."""

    max_samples: int = 160  # ring positions
    min_samples: int = 40
    probe_count: int = 3  # sources that are tested first, since most shots are uniformly sharp
    min_error_reduction: float = 0.15  # as a fraction of the absolute error


PARAMETERS = SharpnessParameters()


def match_sharpness(
    region: FillRegion, sources: list[SourceMap], images: list[SourceImage]
) -> list[SourceImage]:
    """Return the `images` of `sources`, each filtered if that clearly lowers its ring error."""
    interior = ~dilate_mask(~region.ring, 1)
    interior[[0, -1]] = interior[:, [0, -1]] = False
    cells = np.flatnonzero(interior)
    if len(cells) < PARAMETERS.min_samples or not sources:
        return images
    indices = np.linspace(0, len(cells) - 1, min(PARAMETERS.max_samples, len(cells))).astype(int)
    cells, offsets = cells[indices], np.concatenate([_AXES, 3 * _AXES]) * region.space.scale
    stencil = np.concatenate([[[0, 0]], offsets, -offsets]).astype(np.float32)
    maps = [region.grid.nodes, *(source.positions for source in sources)]
    # Half a pixel from a node is a pixel centre, where the target is not resampled.
    centres = np.stack([positions.reshape(-1, 2)[cells] for positions in maps]) - 0.5
    points, all_images = centres[:, None] + stencil[:, None], [region.plate, *images]

    def fit_every(stride: int) -> NDArray[np.float32]:
        samples = region.images.sample_images(all_images[::stride], points[::stride])
        tone_mapped = region.space.tone.map_values(samples[..., 1])
        return _fit_filters(tone_mapped[:1], tone_mapped[1:])

    probe_count = PARAMETERS.probe_count
    if len(images) > 2 * probe_count and not fit_every(len(images) // probe_count).any():
        return images
    filtered = []
    for source, image, weights in zip(sources, images, fit_every(1), strict=True):
        if weights.any() and source.cells.any():
            window = compute_bounding_window(
                source.positions[source.cells], region.grid.cell_size + 4
            )
            if not (window := window & image.window).is_empty:
                image = filter_sharpness(region.images.device, image, window, offsets, weights)
        filtered.append(image)
    return filtered


def _fit_filters(target: NDArray[Any], sources: NDArray[Any]) -> NDArray[np.float32]:
    """Return second-difference weights (sources, offsets) from (sources, stencil, samples).

    A row is zero if its filter is not worth applying.
    """
    count = target.shape[1] // 2
    valid = np.isfinite(target.sum(axis=1) + sources.sum(axis=1))
    target, sources = np.nan_to_num(target), np.nan_to_num(sources)
    target_curvature, curvature = (
        x[:, 1 : 1 + count] + x[:, 1 + count :] - 2 * x[:, :1] for x in (target, sources)
    )
    sample_counts = np.maximum(valid.sum(axis=1, keepdims=True), 1)
    difference = (target[:, 0] - sources[:, 0]) * valid
    difference -= difference.sum(axis=1, keepdims=True) / sample_counts
    mean_error = (np.abs(difference) * valid).sum(axis=1, keepdims=True) / sample_counts
    confidence = valid / (1 + np.square(difference) / (16 * np.square(mean_error) + 16))
    # Ordinary least squares would also blur away grain and misalignment. With the mean of both
    # images as an instrumental variable, the fit only equalises their spectra.
    instrument = (target_curvature + curvature) * (confidence[:, None] / 2)
    normal = np.einsum("sip,sjp->sij", instrument, curvature)
    normal += np.eye(count) * (0.05 * np.abs(normal) + 10)
    moments = np.einsum("sip,sp->si", instrument, difference)
    weights = np.linalg.solve(normal, moments[..., None])[..., 0]
    residual = difference - np.einsum("si,sip->sp", weights, curvature)
    before, after = ((confidence * np.abs(x)).sum(axis=1) for x in (difference, residual))
    accepted = after < (1 - PARAMETERS.min_error_reduction) * before
    accepted &= (sample_counts[:, 0] >= PARAMETERS.min_samples) & (np.abs(weights).sum(axis=1) < 2)
    return np.asarray(weights * accepted[:, None], np.float32)
