"""A lock: the solve saved in the directory that `solve` names, and the frames that it matches."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.solve import MANIFEST_NAME, Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.mattes import Matte
from cleanplate.plugin.media.pixels import convert_channel_count
from cleanplate.plugin.nodes.doubts import read_doubts
from cleanplate.plugin.session.host import FULL_SCALE
from cleanplate.plugin.session.inputs import BLACK_CLIP, CallbackClip, pad_image
from cleanplate.plugin.session.renderer import AlphaRole, FrameRenderer
from cleanplate.plugin.session.state import NodeState

METADATA_KEY = "host"


class StoredWindow(msgspec.Struct, array_like=True):
    """Stored as [x, y, width, height]: full-size pixels from the host's origin, y downwards."""

    x: int
    y: int
    width: int
    height: int


class HostMetadata(msgspec.Struct):
    """The schema of METADATA_KEY in a solve's metadata. The command line does not write it."""

    canvas: StoredWindow = msgspec.field(name="canvas")
    channel_count: Literal[3, 4] = msgspec.field(name="channels")
    plate_range: tuple[int, int] = msgspec.field(name="plate")  # Source's first and last frame
    alpha_is_matte: bool | None = msgspec.field(name="alpha_is_matte", default=None)  # not in 0.1.0


class PlateChangedError(CleanplateError):
    def __init__(self, frame: int, directory: Path) -> None:
        super().__init__(
            f"the plate at frame {frame} has changed since it was locked in {directory}: "
            "restore it, or name an empty solve directory"
        )


def save_lock(
    solve: Solve,
    directory: Path,
    canvas: Window,
    alpha_role: AlphaRole,
    plate_frames: range,
) -> None:
    """Save `solve` in `directory`, with the host-space `canvas` and the rest of HostMetadata."""
    metadata = HostMetadata(
        canvas=StoredWindow(x=canvas.x, y=canvas.y, width=canvas.width, height=canvas.height),
        channel_count=4 if alpha_role is AlphaRole.TRANSPARENCY else 3,
        plate_range=(plate_frames[0], plate_frames[-1]),
        alpha_is_matte=alpha_role is AlphaRole.MATTE,
    )
    stored = {METADATA_KEY: msgspec.to_builtins(metadata)}
    replace(solve, metadata=solve.metadata | stored).save_copy(directory)


class Lock:
    """Matches a host's frames with a saved solve's, by their pixels."""

    def __init__(self, solve: Solve, state: NodeState) -> None:
        self.solve, self.directory = solve, solve.store.directory
        if solve.node != state.host.node_name:
            raise CleanplateError(
                f"{self.directory} holds a {solve.node} solve: give this node its own directory"
            )
        try:
            metadata = msgspec.convert(solve.metadata.get(METADATA_KEY), HostMetadata | None)
        except msgspec.ValidationError as error:
            raise CleanplateError(
                f"{self.directory / MANIFEST_NAME} is damaged ({error}): "
                "name an empty solve directory"
            ) from None
        if metadata:
            stored = metadata.canvas
            self.canvas = Window(x=stored.x, y=stored.y, width=stored.width, height=stored.height)
            self._plate_range, self._channel_counts = metadata.plate_range, [metadata.channel_count]
        else:
            self.canvas = state.compute_canvas(solve.frames, FULL_SCALE)
            self._plate_range, self._channel_counts = (solve.frames[0], solve.frames[-1]), [3, 4]
        self._alpha_is_matte = metadata.alpha_is_matte if metadata else None
        self._doubtful_frames = list(read_doubts(solve) or ())
        self._manifest_mtime_ns = get_mtime_ns(self.directory / MANIFEST_NAME)
        self._frames_by_hash: dict[str, list[int]] = {}
        for frame, frame_hash in zip(solve.frames, solve.frame_hashes["plate"], strict=True):
            self._frames_by_hash.setdefault(frame_hash, []).append(frame)
        self._frame_offset = 0  # from the host's frame numbers to the solve's
        self._shot = state.build_shot(BLACK_CLIP, self.canvas, solve.frames, FULL_SCALE)
        self.renderer = FrameRenderer(solve, self._shot, state.values)

    @property
    def doubtful_frames(self) -> list[int]:
        """The frames that were doubtful when the solve was locked, in the host's numbering."""
        return [frame - self._frame_offset for frame in self._doubtful_frames]

    def is_current(self, directory: Path) -> bool:
        """Return whether this is the solve that is saved in `directory` now."""
        mtime_ns = get_mtime_ns(directory / MANIFEST_NAME)
        return (directory, mtime_ns) == (self.directory, self._manifest_mtime_ns)

    def get_alpha_role(self, state: NodeState) -> AlphaRole:
        """Return the role of Source's alpha, inferred if the solve does not record it."""
        if self._channel_counts[0] == 4:
            return AlphaRole.SOLVED_MATTE if self._alpha_is_matte else AlphaRole.TRANSPARENCY
        alpha_is_matte, input_format = self._alpha_is_matte, state.host.input_format
        if alpha_is_matte is None:
            alpha_is_matte = not (input_format.is_opaque and "Matte" in input_format.channel_counts)
        return AlphaRole.MATTE if alpha_is_matte else AlphaRole.UNUSED

    def map_frame(self, frame: int) -> int | None:
        """Return the solve's frame for a host's `frame`, by number alone, or None."""
        locked_frame = frame + self._frame_offset
        return locked_frame if locked_frame in self.solve.frames else None

    def match_frame(self, state: NodeState, source: Image, check_id: float) -> int | None:
        """Return the solve's frame whose plate is `source`, or None for a frame outside the solve.

        `source` is the current frame, as full-size RGBA on `canvas`.
        """
        frame, frames = state.host.frame, state.host.input_format.frames
        matches = self._find_frames(source)
        if (frames[0], frames[-1]) == self._plate_range:
            self._frame_offset = 0
        elif frame + self._frame_offset not in matches:
            is_unique = len(matches) == 1
            self._frame_offset = (
                matches[0] - frame if is_unique else self._search_offset(state, check_id)
            )
        locked_frame = self.map_frame(frame)
        if locked_frame is not None and locked_frame not in matches:
            raise PlateChangedError(frame, self.directory)
        if (
            self._alpha_is_matte is None
            and locked_frame is not None
            and self._channel_counts == [4]
        ):
            self._alpha_is_matte = self._detect_solved_matte(state, source, locked_frame, check_id)
        return locked_frame

    def _detect_solved_matte(
        self, state: NodeState, source: Image, locked_frame: int, check_id: float
    ) -> bool:
        """Return whether the solve's matte is the alpha of `source`, its `locked_frame`."""

        def matches_matte(frame: int, image: Image) -> bool:
            matte = Matte(CallbackClip(lambda *_: image), self._shot, "A")
            return self.solve.matches_input(
                "matte", frame, matte.read_window(frame, self._shot.canvas)
            )

        if self.solve.node != "remove" or not matches_matte(locked_frame, source):
            return False
        if source[..., 3].any():
            return True
        # An unused alpha also equals an empty matte, so compare a frame where that is not empty.
        hashes = dict(zip(self.solve.frames, self.solve.frame_hashes["matte"], strict=True))
        frame = next((f for f in hashes if hashes[f] != hashes[locked_frame]), locked_frame)
        image = state.host.fetch_image(
            "Source", frame - self._frame_offset, self.canvas, check_id, 4
        )
        return image.pixels is not None and matches_matte(frame, pad_image(image, self.canvas))

    def _find_frames(self, source: Image) -> list[int]:
        """Return the solve's frames that equal `source`. A match fixes the channel count."""
        for count in self._channel_counts:
            if frames := self._frames_by_hash.get(hash_array(convert_channel_count(source, count))):
                self._channel_counts = [count]
                return frames
        return []

    def _search_offset(self, state: NodeState, check_id: float) -> int:
        """Find the solve in a plate that new handles have renumbered, from its middle outwards."""
        middle_frame = self.solve.frames[len(self.solve.frames) // 2] - self._frame_offset
        for frame in sorted(state.shot_frames, key=lambda frame: abs(frame - middle_frame)):
            image = state.host.fetch_image("Source", frame, self.canvas, check_id, None)
            if image.pixels is not None and (
                matches := self._find_frames(pad_image(image, self.canvas))
            ):
                offsets = (match - frame for match in matches)
                return min(offsets, key=lambda offset: abs(offset - self._frame_offset))
        raise PlateChangedError(state.host.frame, self.directory)


def get_mtime_ns(path: Path) -> int | None:
    """Return a file's modification time, or None if it is inaccessible."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
