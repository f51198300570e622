"""The `patch` method: synthesise the hole from space-time patches (Le 2019, chapter 5)."""

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.inpainting.contrast import restore_contrast
from cleanplate.engine.inpainting.energy import Matches, minimise_patch_energy
from cleanplate.engine.inpainting.volume import Volume, quantise_tone_mapped
from cleanplate.engine.remove import working_space
from cleanplate.engine.remove.methods.chunk_volume import VolumeOptions
from cleanplate.engine.remove.methods.dynamic_texture import DynamicTexture, detect_dynamic_texture
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.methods.volumetric import VolumetricMethod
from cleanplate.engine.remove.patch import Origin
from cleanplate.engine.remove.results import Fill


class PatchMethod(VolumetricMethod):
    """It replaces the whole hole, or only `selection` if that is given."""

    origin = Origin.PATCH

    def __init__(
        self, inputs: FillInputs, context: ExecutionContext, selection: DynamicTexture | None = None
    ) -> None:
        self._is_selective = selection is not None
        self._texture = selection or detect_dynamic_texture(inputs, context)
        frames = selection.frames if selection else inputs.images.space.hole_frames
        radius = working_space.PARAMETERS.patch_radius
        options = VolumeOptions(radius, excludes_kept_objects=self._is_selective)
        super().__init__(inputs, context, frames, options)

    def _compute_weights(self, frame: int, fill: Fill) -> tuple[Mask, Mask]:
        space = self._inputs.images.space
        field = self._texture.compute_field(frame)
        uncertainty = space.get_grid(frame).upsample_field(field, fill.window)
        if space.has_keep_matte:  # a kept object is rebuilt from its own pixels
            uncertainty = uncertainty * (1 - fill.foreground_alpha)
        return uncertainty if self._is_selective else np.ones_like(uncertainty), uncertainty

    def _search_patches(self, volume: Volume) -> Matches:
        device, iterations = self._inputs.images.device, self._inputs.patch_iterations
        return minimise_patch_energy(device, volume, iterations, self._context.check_cancelled)

    def _restore_detail(self, colour: Image, texture: Image, hole: Mask, weight: Mask) -> None:
        size = texture.shape[1::-1]
        small = cv2.resize(colour, size, interpolation=cv2.INTER_AREA)[..., :3]
        small = quantise_tone_mapped(self._inputs.images.space.tone.map_values(small))
        small_hole = cv2.resize(hole.view(np.uint8), size).view(bool)
        restored = restore_contrast(colour, small, texture, small_hole)
        weight, difference = (weight * hole)[..., None], restored - colour
        colour += weight * difference
