"""A host's inputs as engine clips, with the content hash of every full frame that was read."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.storage.scratch import DiskCachedClip
from cleanplate.errors import CleanplateError
from cleanplate.plugin import limits
from cleanplate.plugin.session import signatures
from cleanplate.plugin.session.host import HostImage
from cleanplate.plugin.session.state import NodeState

# After this many repeated fetches of this duration, the host is assumed not to cache the plate.
SLOW_FETCH_COUNT, SLOW_FETCH_SECONDS = 4, 0.025


class InputFrame(NamedTuple):
    clip: str
    frame: int


class InputChangedError(CleanplateError):
    """A frame of an input differs from its previous read."""


class MissingImageError(CleanplateError):
    def __init__(self, clip: str, frame: int) -> None:
        super().__init__(f"{clip} gave no image at frame {frame}: fix the nodes that feed it")


@dataclass(frozen=True)
class CallbackClip:
    read_window: Callable[[int, Window], Image]


BLACK_CLIP = CallbackClip(lambda frame, window: np.zeros((*window.shape, 3), np.float32))


def pad_image(image: HostImage, window: Window) -> Image:
    """Return `window` of `image`, which has pixels: NaN (0 for integers) where it has no data."""
    assert image.pixels is not None
    fill_value = np.nan if image.pixels.dtype.kind == "f" else 0
    return crop_or_pad(image.pixels, image.data_window, window, fill_value)


class HostInputs:
    """The inputs of one solve. Each later action that uses it replaces `state` and `check_id`.

    `create_proxy` gives the same inputs at another render scale.
    """

    def __init__(self, state: NodeState, check_id: float, is_final_render: bool = False) -> None:
        self.state, self.check_id = state, check_id
        self.canvas = state.compute_canvas(state.shot_frames, state.host.scale)  # in host space
        limits.check_size(self.canvas.width, self.canvas.height, "the plate")
        self.frame_hashes: dict[InputFrame, str] = {}  # least recently fetched first
        self.slow_fetch_count = 0
        self._coarse_signatures: dict[InputFrame, Image | None] = {}  # at the solve's scale
        self._fine_signatures: dict[InputFrame, Image | None] = {}  # at this scale, if a proxy
        self._is_resized = False
        self._is_final_render, self._lock = is_final_render, threading.Lock()

    def create_proxy(self, state: NodeState) -> "HostInputs":
        """Return these inputs at the smaller scale of `state`, for staleness checks.

        A frame is compared coarsely with this scale's at its first fetch, and finely after that.
        """
        proxy = HostInputs(state, self.check_id)
        proxy.frame_hashes = dict.fromkeys(self.frame_hashes, "")
        proxy._coarse_signatures, proxy._is_resized = self._coarse_signatures, True
        return proxy

    def build_shot(self, channel_count: int) -> Shot:
        """Return the shot whose plate is the first `channel_count` channels of Source."""
        state, plate = self.state, self.open_image_clip("Source", channel_count)
        # In any other action the artist can edit the plate mid-solve, so the node copies it all.
        if self._is_final_render:
            plate = _AdaptiveDiskCachedClip(plate, self)
        return state.build_shot(plate, self.canvas, state.shot_frames, state.host.scale)

    def open_image_clip(self, clip: str, channel_count: int) -> Clip:
        """Return an input as a clip of `channel_count` channels, NaN where it has no data."""

        def read_window(frame: int, window: Window) -> Image:
            image, window = self._fetch_window(clip, frame, window, channel_count)
            if image.pixels is None:
                return np.full((*window.shape, channel_count), np.nan, np.float32)
            return pad_image(image, window)

        return CallbackClip(read_window)

    def open_matte_source(self, clip: str) -> Clip:
        """Return an input as a clip with its own channels, zero where it has no data."""
        channel_count = self.state.host.input_format.channel_counts[clip]

        def read_window(frame: int, window: Window) -> Image:
            image, window = self._fetch_window(clip, frame, window, None)
            if image.pixels is None:
                return np.zeros((*window.shape, channel_count), np.float32)
            return crop_or_pad(image.pixels, image.data_window, window)

        return CallbackClip(read_window)

    def is_connected(self, clip: str, frames: Iterable[int]) -> bool:
        """Return whether `clip` is connected. In an unreliable host, it needs data on a frame."""
        host = self.state.host
        return clip in host.input_format.channel_counts and (
            host.has_reliable_connections
            or any(not self.fetch_frame(clip, frame).data_window.is_empty for frame in frames)
        )

    def fetch_frame(self, clip: str, frame: int, channel_count: int | None = 0) -> HostImage:
        """Fetch a full frame and record its hash. Raise InputChangedError if that has changed."""
        key, is_proxy = InputFrame(clip, frame), self.state.is_proxy
        channel_count = (channel_count or None) if is_proxy else channel_count
        image = self.state.host.fetch_image(clip, frame, self.canvas, self.check_id, channel_count)
        with self._lock:
            previous_hash = self.frame_hashes.pop(key, image.content_hash)
            self.frame_hashes[key] = previous_hash
        if not self._is_resized:
            self._record_coarse_signature(key, image)
        is_identical = previous_hash == image.content_hash
        if not (self._matches_proxy(key, image) if is_proxy else is_identical):
            raise InputChangedError(
                f"{clip} gives different pixels each time that frame {frame} is read: "
                "render it to files, and connect those"
            )
        return image

    def _record_coarse_signature(self, key: InputFrame, image: HostImage) -> None:
        """Keep the signature of the fetch that has the most channels."""
        known = self._coarse_signatures.get(key)
        channel_count = 0 if known is None else known.shape[2]
        if image.pixels is not None and image.pixels.shape[2] > channel_count:
            self._coarse_signatures[key] = signatures.compute_coarse_signature(image, self.canvas)

    def _matches_proxy(self, key: InputFrame, image: HostImage) -> bool:
        if self._is_resized and key not in self._fine_signatures and key in self._coarse_signatures:
            coarse = signatures.compute_coarse_signature(image, self.canvas)
            if not signatures.matches_signature(coarse, self._coarse_signatures[key], self.canvas):
                return False
        fine = signatures.compute_fine_signature(image)
        known = self._fine_signatures.setdefault(key, fine)
        if fine is not None and known is not None and fine.shape[2] > known.shape[2]:
            self._fine_signatures[key] = fine
        return signatures.matches_signature(fine, known, self.canvas)

    def _fetch_window(
        self, clip: str, frame: int, window: Window, channel_count: int | None
    ) -> tuple[HostImage, Window]:
        """Return the image for a `window` of the canvas, and that window in host space."""
        window = window.translate_window(self.canvas.x, self.canvas.y)
        is_repeat = (clip, frame) in self.frame_hashes
        if window == self.canvas:
            image = self.fetch_frame(clip, frame, channel_count)
        else:
            image = self.state.host.fetch_image(clip, frame, window, self.check_id, channel_count)
        if is_repeat and clip == "Source":
            self.slow_fetch_count += image.fetch_seconds > SLOW_FETCH_SECONDS
        if image.is_missing:
            raise MissingImageError(clip, frame)
        return image, window


class _AdaptiveDiskCachedClip(DiskCachedClip):
    """Bypasses the disk cache until slow fetches show that the host does not cache the plate."""

    def __init__(self, plate: Clip, inputs: HostInputs) -> None:
        super().__init__(plate, Window(0, 0, inputs.canvas.width, inputs.canvas.height))
        self._plate, self._inputs = plate, inputs

    def read_window(self, frame: int, window: Window) -> Image:
        if self._inputs.slow_fetch_count < SLOW_FETCH_COUNT:
            return self._plate.read_window(frame, window)
        return super().read_window(frame, window)
