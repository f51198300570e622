"""Run an inpainting network that takes an image and a mask, as LaMa's ONNX export does.

Its inputs are float32 RGB (1, 3, height, width) from 0 to 1, and a mask (1, 1, height, width) that
is 1 in the hole. Its first output is RGB of the same size, from 0 to 1 or from 0 to 255.
"""

import cv2
import numpy as np

from cleanplate.errors import CleanplateError, MachineError
from cleanplate.onnx_models.arrays import Array
from cleanplate.onnx_models.runtime.session import Runtime

MAX_SIDE_PIXELS, SIDE_MULTIPLE = 512, 32  # of a dynamic dimension
MAX_UNIT_MEAN = 2.0  # an output with a larger mean is taken to range from 0 to 255


class InpaintingNetwork:
    """A loaded network. `name` identifies its file in error messages."""

    def __init__(self, graph: bytes, name: str, runtime: Runtime) -> None:
        self._name = name
        try:
            self._session = runtime.open_session(graph)
        except MachineError as error:
            raise type(error)(f"cannot load the inpainting model {name}: {error}") from error
        shapes = self._session.input_shapes
        names = {shape[1]: name for name, shape in shapes.items() if len(shape) == 4}
        if len(shapes) != 2 or names.keys() != {1, 3}:
            raise self._create_error(f"has the inputs {shapes}")
        self._image_name, self._mask_name = names[3], names[1]
        self._fixed_shape = shapes[self._image_name][2:]

    def inpaint_image(self, image: Array, hole: Array) -> Array:
        """Return float32 RGB `image` (height, width, 3; 0 to 255), estimated in the bool `hole`."""
        zoom = min(1, MAX_SIDE_PIXELS / max(hole.shape))
        height, width = (
            fixed or SIDE_MULTIPLE * max(1, round(zoom * length / SIDE_MULTIPLE))
            for fixed, length in zip(self._fixed_shape, hole.shape, strict=True)
        )
        is_reduced = width * height < hole.size
        interpolation = cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR
        colour, coverage = (
            cv2.resize(array.astype(np.float32), (width, height), interpolation=interpolation)
            for array in (image, hole)
        )
        mask: Array = (coverage > 0).astype(np.float32)
        planes: Array = colour.transpose(2, 0, 1).clip(0, 255) / np.float32(255) * (1 - mask)
        inputs = {self._image_name: planes[None], self._mask_name: mask[None, None]}
        output = self._session.run_graph(inputs)[0]
        if output.shape != (1, 3, height, width):
            raise self._create_error(
                f"returns the shape {output.shape} for {width}x{height} pixels"
            )
        if not np.isfinite(output).all():
            raise self._create_error("returns values that are not finite")
        gain = 1 if output.mean() > MAX_UNIT_MEAN else 255
        result = np.ascontiguousarray(gain * output[0].transpose(1, 2, 0), np.float32)
        result = cv2.resize(result.clip(0, 255), hole.shape[::-1])
        return np.where(hole[..., None], result, image)

    def _create_error(self, problem: str) -> CleanplateError:
        return CleanplateError(
            f"the inpainting model {self._name} {problem}: it must take an image (1, 3, height, "
            "width) and a mask (1, 1, height, width), and return an image of the same shape"
        )
