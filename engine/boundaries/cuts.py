"""Cut detection: a change between thumbnails that no motion or change of illumination explains."""

from dataclasses import dataclass

import numpy as np

from cleanplate.engine.boundaries.thumbnails import ThumbnailSequence


@dataclass(frozen=True)
class CutParameters:
    """Correlations run from -1 to 1."""

    same_scene_correlation: float = 0.5  # at or above it, two frames show one scene
    max_flash_frames: int = 4
    # Suffices to rejoin a scene after a flash, which is more common than a subshot so short.
    after_flash_correlation: float = 0.3
    neighbour_frames: int = 3  # on each side of a cut
    min_correlation_drop: float = 0.3  # of a cut, below the median of those neighbours


PARAMETERS = CutParameters()


def measure_correlations(thumbnails: ThumbnailSequence) -> list[float]:
    """Return the correlation of each frame with the one before it; NaN for the first."""
    return [np.nan, *(thumbnails.correlate_frames(n - 1, n) for n in range(1, len(thumbnails)))]


def find_cuts(thumbnails: ThumbnailSequence, correlations: list[float]) -> list[int]:
    """Return the indices of the frames that begin another scene."""
    candidates: list[int] = []
    for index, correlation in enumerate(correlations):
        threshold = PARAMETERS.same_scene_correlation
        if correlation < threshold:
            if candidates and index - candidates[-1] <= PARAMETERS.max_flash_frames:
                threshold = PARAMETERS.after_flash_correlation
            candidates.append(index)
            for earlier in range(max(0, index - PARAMETERS.max_flash_frames - 1), index - 1):
                if thumbnails.correlate_frames(earlier, index) >= threshold:
                    candidates = [start for start in candidates if start <= earlier]
    return [index for index in candidates if _is_isolated_drop(correlations, index)]


def _is_isolated_drop(correlations: list[float], index: int) -> bool:
    """Return whether `correlations[index]` is far below its neighbours.

    In a whip pan, rain or pure grain every correlation is low, and none is a cut.
    """
    radius = PARAMETERS.neighbour_frames
    neighbours = (
        correlations[max(1, index - radius) : index] + correlations[index + 1 : index + 1 + radius]
    )
    if not neighbours:
        return False
    return float(np.median(neighbours)) - correlations[index] > PARAMETERS.min_correlation_drop
