"""Turn a node's output into the RGBA image that a host expects."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_dtype, convert_to_float
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.opencv_state import disable_ipp
from cleanplate.engine.remove.patch import Patch
from cleanplate.engine.storage.solve import Solve
from cleanplate.plugin.controls import ControlValues
from cleanplate.plugin.media.pixels import convert_channel_count, convert_pixel_type
from cleanplate.plugin.nodes.builder import build_solved_node
from cleanplate.plugin.nodes.remove import RemoveNode
from cleanplate.plugin.session.outlines import (
    EFFECT_COLOURS,
    OBJECT_COLOURS,
    Outline,
    get_colour_name,
    trace_outline,
)

_PREFETCH_EXECUTOR = ThreadPoolExecutor(1, initializer=disable_ipp)


class AlphaRole(Enum):
    """What Source's alpha is to Remove, and so what the result's alpha is."""

    TRANSPARENCY = auto()  # part of the plate: filled like the colour
    MATTE = auto()  # the matte: 1 in the result, and not part of the plate that a lock verifies
    SOLVED_MATTE = auto()  # the matte, but part of the plate in a command-line solve
    UNUSED = auto()  # absent, or declared opaque: copied

    @property
    def channel_count(self) -> int:
        """The number of Source's channels that make up the plate."""
        return 4 if self in (AlphaRole.TRANSPARENCY, AlphaRole.SOLVED_MATTE) else 3

    @property
    def is_matte(self) -> bool:
        return self in (AlphaRole.MATTE, AlphaRole.SOLVED_MATTE)


class FrameRenderer:
    """Renders frames of a finished solve. The caller verifies each plate against it."""

    def __init__(self, solve: Solve, shot: Shot, values: ControlValues) -> None:
        self.solve, self._node = solve, build_solved_node(solve, shot, values)
        self._prefetched: dict[tuple[int, float], Future[Patch]] = {}  # by frame and grain

    def render_frame(
        self,
        frame: int,
        source: Image,
        alpha_role: AlphaRole,
        values: ControlValues,
        outlines: list[Outline] | None = None,
    ) -> Image:
        """Return the RGBA output on the canvas. `source`, RGBA on the canvas, is overwritten.

        Segment appends the edges of its mattes to `outlines`, if that is given.
        """
        node = self._node
        node.set_render_controls(values)
        if not isinstance(node, RemoveNode):
            mattes = node.render_mattes(frame, convert_channel_count(source, 3))
            if outlines is not None:
                outlines += trace_objects(mattes, node.object_names)
                for (_, effect), matte in node.render_effects(frame).items():
                    outlines.append(trace_outline(matte, EFFECT_COLOURS[effect]))
            return insert_mattes(source, mattes)
        patch = self._render_patch(node, frame, values["grain"])
        image = node.apply_patch(patch, source[..., : alpha_role.channel_count], in_place=True)
        if values["view"] == "result":
            return set_alpha(source, 1) if alpha_role.is_matte else source
        return image.repeat(4, axis=2) if image.shape[2] == 1 else convert_channel_count(image, 4)

    def _render_patch(self, node: RemoveNode, frame: int, grain: float) -> Patch:
        """Return the patch of `frame`, and start the next one's while the host uses this one."""
        future, self._prefetched = self._prefetched.get((frame, grain)), {}
        if frame + 1 in self.solve.frames and frame + 1 not in self.solve.unsolved_frames:
            next_future = _PREFETCH_EXECUTOR.submit(node.render_patch, frame + 1, grain)
            self._prefetched[frame + 1, grain] = next_future
        return future.result() if future else node.render_patch(frame, grain)


def render_resampled(
    proxy: Image, canvas: Window, render: Callable[[Image], Image], is_fill: bool
) -> Image:
    """Return `render` of the RGBA `proxy` at the size of `canvas`, resized back where it changed.

    With `is_fill`, colour is averaged over the changed pixels alone, since the others have traces
    of the object from the upsampling.
    """

    def downsample_image(image: Image) -> Image:
        return cv2.resize(image, proxy.shape[1::-1], interpolation=cv2.INTER_AREA)

    upsampled: Image = cv2.resize(convert_to_float(proxy), canvas[2:])
    rendered = render(upsampled.copy())
    is_changed: Mask = upsampled.view(np.uint32) != rendered.view(np.uint32)
    changed_fraction, result = downsample_image(is_changed.astype("f")), downsample_image(rendered)
    if is_fill:
        total = downsample_image(np.where(is_changed, rendered, np.float32(0)))
        means: Image = total / np.maximum(changed_fraction, 1e-9)
        result[..., :3] = means[..., :3]
    return np.where(changed_fraction > 0, convert_to_dtype(result, proxy.dtype), proxy)


def set_alpha(image: Image, alpha: float) -> Image:
    """Set the alpha of an RGBA `image` to a constant from 0 to 1, in place, and return it."""
    image[..., 3] = convert_to_dtype(np.array(alpha), image.dtype)
    return image


def trace_objects(mattes: Mapping[str, Mask], object_names: list[str]) -> list[Outline]:
    """Return the edge of each of `mattes`, in the colour of its index in `object_names`."""
    return [
        trace_outline(matte, OBJECT_COLOURS[get_colour_name(name, object_names)])
        for name, matte in mattes.items()
    ]


def insert_mattes(image: Image, mattes: Mapping[str, Mask]) -> Image:
    """Put the union of `mattes` in the alpha of an RGBA `image`, in place, and return it."""
    set_alpha(image, 0)
    for matte in mattes.values():
        slices = Window.from_mask(matte).slices
        region, coverage = image[slices], matte[slices]
        alpha: Mask = region[..., 3]
        np.maximum(alpha, convert_pixel_type(coverage, image.dtype), out=alpha)
    return image
