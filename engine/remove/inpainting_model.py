"""Single-image inpainting, with the network that the `inpaint` control selects as its guide."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.tone import ToneCurve
from cleanplate.engine.image.window import Window
from cleanplate.engine.inpainting.still import SourceFrame, StillInpainter
from cleanplate.engine.motion.flow import list_opencl_gpus
from cleanplate.engine.remove.results import PackedImage
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.onnx_models.inpaint.model import InpaintingNetwork
from cleanplate.onnx_models.runtime.registry import LAMA
from cleanplate.onnx_models.runtime.session import Runtime


@dataclass(frozen=True)
class ModelParameters:
    """The resolution of the search, and what a network sees."""

    # By `quality`: the square root of a hole's area, in the voxels on which sources are sought.
    hole_sides: tuple[tuple[str, int], ...] = ("draft", 28), ("normal", 40), ("best", 56)
    context_fraction: float = 0.75  # of a hole's longer side, on each side of it
    min_context_pixels: int = 32


PARAMETERS = ModelParameters()


class NetworkGuide:
    """LaMa or a studio's model. The session opens at the first estimate."""

    def __init__(self, path: Path, context: ExecutionContext) -> None:
        self._path, self._context, self._lock = path, context, threading.Lock()
        try:
            self._graph = path.read_bytes()
        except OSError as error:
            reason = explain_os_error(error)
            raise CleanplateError(f"cannot read the inpainting model {path}: {reason}") from None

    @property
    def identity(self) -> str:
        """The hash of the model file, and the device."""
        return f"{xxhash.xxh3_128_hexdigest(self._graph)} on {self._runtime.identity}"

    def predict_image(self, tone_mapped: Image, unknown: Mask, hole: Window) -> Image:
        """Return `tone_mapped` with its `unknown` pixels estimated on a square around `hole`."""
        length = max(hole.shape)
        context = max(round(PARAMETERS.context_fraction * length), PARAMETERS.min_context_pixels)
        height, width = (min(length + 2 * context, limit) for limit in unknown.shape)
        x = min(max(hole.x + (hole.width - width) // 2, 0), unknown.shape[1] - width)
        y = min(max(hole.y + (hole.height - height) // 2, 0), unknown.shape[0] - height)
        crop, result = Window(x, y, width, height).slices, tone_mapped.copy()
        with self._lock:
            result[crop] = self._network.inpaint_image(tone_mapped[crop], unknown[crop])
        return result

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime.select_device(self._context.device, self._context.threads, list_opencl_gpus)

    @cached_property
    def _network(self) -> InpaintingNetwork:
        return InpaintingNetwork(self._graph, str(self._path), self._runtime)


class InpaintingModel:
    """Completes one image. `name` is "auto", "patch", "lama" or the path of an ONNX file."""

    def __init__(self, name: str, quality: str, device: Device, context: ExecutionContext) -> None:
        self._device, self._guide = device, None
        self._hole_side = dict(PARAMETERS.hole_sides)[quality]
        if name not in ("auto", "patch"):
            self._guide = NetworkGuide(LAMA.fetch_file() if name == "lama" else Path(name), context)

    @cached_property
    def identity(self) -> str:
        """A cache key for the guide."""
        return self._guide.identity if self._guide else "patch"

    def inpaint_image(
        self, tone: ToneCurve, frames: Sequence[SourceFrame], hole: Mask, context: ExecutionContext
    ) -> PackedImage:
        """See `StillInpainter.inpaint_image`."""
        predict_image = self._guide.predict_image if self._guide else None
        inpainter = StillInpainter(
            self._device, tone, self._hole_side, predict_image, context.check_cancelled
        )
        return inpainter.inpaint_image(frames, hole)
