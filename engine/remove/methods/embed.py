"""The `embed` method: mix each patch from its nearest neighbours along the motion (Ebdelli)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.inpainting.embedding import Embedding, embed_neighbours
from cleanplate.engine.inpainting.volume import Volume
from cleanplate.engine.remove.methods.chunk_volume import VolumeOptions
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.methods.volumetric import VolumetricMethod
from cleanplate.engine.remove.patch import Origin
from cleanplate.engine.remove.results import Fill


@dataclass(frozen=True)
class EmbedParameters:
    """The extent of the volume."""

    context_radius: int = 32  # working pixels around the hole


PARAMETERS = EmbedParameters()


class EmbedMethod(VolumetricMethod):
    """By default it replaces the whole hole on every frame.

    Otherwise `frames` need it, and `compute_fraction(frame, window)` is how much it replaces.
    """

    origin = Origin.EMBED

    def __init__(
        self,
        inputs: FillInputs,
        context: ExecutionContext,
        frames: list[int] | None = None,
        compute_fraction: Callable[[int, Window], Mask] | None = None,
    ) -> None:
        options = VolumeOptions(PARAMETERS.context_radius, is_pixel_exact=True)
        super().__init__(inputs, context, frames or inputs.images.space.hole_frames, options)
        self._compute_fraction = compute_fraction

    def _compute_weights(self, frame: int, fill: Fill) -> tuple[Mask, Mask]:
        uncertainty = np.zeros(fill.window.shape, np.float32)
        if self._compute_fraction:
            return self._compute_fraction(frame, fill.window), uncertainty
        return np.ones_like(uncertainty), uncertainty

    def _search_patches(self, volume: Volume) -> Embedding:
        device, count = self._inputs.images.device, self._inputs.neighbour_count
        return embed_neighbours(device, volume, count, self._context.check_cancelled)
