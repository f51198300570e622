"""Align a shot's files on one canvas, as the clips that the engine reads."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Protocol

import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin import limits
from cleanplate.plugin.legacy import is_legacy_solve
from cleanplate.plugin.mattes import CHANNEL_ABBREVIATIONS, Matte
from cleanplate.plugin.media import png
from cleanplate.plugin.media.base import ReorientedSource, Source
from cleanplate.plugin.media.clean_plate import prepare_clean_plate, prepare_legacy_clean_plate
from cleanplate.plugin.media.names import format_frame_list
from cleanplate.plugin.media.pixels import (
    convert_alpha_association,
    convert_channel_count,
    convert_pixel_type,
)
from cleanplate.plugin.media.source import open_source


@dataclass(frozen=True)
class RenderedFrame:
    """One frame to write, on the canvas."""

    image: Image
    window: Window  # outside it `image` equals `plate`, or zero if there is no plate
    plate: Image | None = None
    channel_names: tuple[str, ...] = ()  # of the channels, if they are mattes
    data_window: Window | None = None  # of both arrays, if it is not the canvas


class AlphaConvention(Protocol):
    """An output, as a Source or a writer describes it."""

    format_name: str
    has_straight_alpha: bool


class FileClip:
    """A `source` on a shot's canvas, with `fill_value` outside its data window.

    `source_frames` maps each frame of the shot to a frame of `source`.
    """

    def __init__(
        self, source: Source, display: Window, source_frames: dict[int, int], fill_value: float
    ) -> None:
        self.source, self.source_frames = source, source_frames
        self._display, self._fill_value = display, fill_value

    def get_data_window(self, frame: int) -> Window:
        """Return the window of the canvas in which `frame` has pixels."""
        data_window = self.source.get_data_window(self.source_frames[frame])
        return data_window.translate_window(self._display.x, self._display.y)

    def get_path(self, frame: int) -> Path:
        """Return the file that holds `frame`."""
        return self.source.files[self.source_frames[frame]]

    def read_window(self, frame: int, window: Window) -> Image:
        """Return `window` of the canvas as (height, width, channels)."""
        data_window = self.get_data_window(frame)
        overlap = window & data_window
        first_row, image = self.source.read_rows(
            self.source_frames[frame], overlap.y - data_window.y, overlap.height
        )
        band = Window(data_window.x, data_window.y + first_row, data_window.width, len(image))
        return crop_or_pad(self._normalize_image(image, frame), band, window, self._fill_value)

    def _normalize_image(self, image: Image, frame: int) -> Image:
        return image


class Plate(FileClip):
    """The `frames` of `source` to process. All must have one pixel type and channel count."""

    def __init__(self, source: Source, frames: range) -> None:
        limits.check_length(len(frames))
        source.require_frames(frames)
        self._solve: Solve | None = None
        self._attach_source(source, frames)

    def match_solve(self, solve: Solve) -> None:
        """Adopt what `solve` shows about this plate: its decoding, and whether alpha is the matte.

        For a saved solve, call this before `shot` or `source` is used: both are replaced if the
        solve was made from release 0.1.0's decoding of the files.
        """
        self._solve, frames = solve, self.shot.frames
        legacy_source = self.source.open_legacy() if frames[0] in solve.frames else None
        if legacy_source:
            legacy = Plate(legacy_source, frames)
            image = legacy.read_window(frames[0], legacy.shot.canvas)
            if solve.matches_input("plate", frames[0], image):
                self._attach_source(legacy_source, frames)

    @property
    def has_legacy_solve(self) -> bool:
        """Whether the other inputs must be read as release 0.1.0 did, to match its solve."""
        return is_legacy_solve(self._solve)

    @cached_property
    def alpha_is_matte(self) -> bool:
        """Whether the matte of the solve given to `match_solve` is this plate's alpha."""
        solve, frames, canvas = self._solve, self.shot.frames, self.shot.canvas
        if not (solve and "matte" in solve.frame_hashes and self.source.has_alpha):
            return False
        alpha = Matte(
            _MatteImageClip(self.source, self.shot.display, self.source_frames, 0), self.shot, "A"
        )

        def matches_matte(frame: int) -> bool:
            mask = alpha.read_window(frame, canvas)  # the matte may be a copy in another pixel type
            copies = (convert_pixel_type(mask, np.dtype(name)) for name in ("u1", "u2", "f4"))
            return any(solve.matches_input("matte", frame, copy) for copy in copies)

        first_frame = self._first_frame_with_alpha
        return first_frame is not None and all(
            map(matches_matte, (first_frame, frames[len(frames) // 2], frames[-1]))
        )

    def needs_opaque_alpha(self, output_format_name: str) -> bool:
        """Return whether alpha is not transparency, and would hide the image in that format.

        That is so if alpha was the matte, which leaves it zero, or is zero under visible colour.
        """
        if output_format_name == self.source.format_name:  # EXR readers show colour at any alpha
            return output_format_name != "openexr" and self.alpha_is_matte
        return self.alpha_is_matte or self._alpha_is_unused

    def convert_alpha(self, image: Image, output: AlphaConvention) -> Image:
        """Return `image`, which has the plate's channels, with alpha as `output` stores it."""
        if image.shape[2] in (2, 4) and self.needs_opaque_alpha(output.format_name):
            return convert_channel_count(image[..., :-1], image.shape[2])
        is_straight = self.source.has_straight_alpha
        return convert_alpha_association(image, is_straight, output.has_straight_alpha)

    @cached_property
    def _first_frame_with_alpha(self) -> int | None:
        read_frame = self.source.read_frame
        return next((n for n in self.shot.frames if (read_frame(n)[..., -1] > 0).any()), None)

    @cached_property
    def _alpha_is_unused(self) -> bool:
        if not self.source.has_alpha or self._first_frame_with_alpha is not None:
            return False
        return any((self.source.read_frame(frame) > 0).any() for frame in self.shot.frames)

    def _attach_source(self, source: Source, frames: range) -> None:
        display = Window(0, 0, *source.size)
        bounds = reduce(operator.or_, map(source.get_data_window, frames), display)
        limits.check_size(bounds.width, bounds.height, f"{source.name}, with its overscan,")
        display = display.translate_window(-bounds.x, -bounds.y)
        super().__init__(source, display, {frame: frame for frame in frames}, np.nan)
        canvas = Window(0, 0, bounds.width, bounds.height)
        self.shot = Shot(self, frames, canvas, display, source.pixel_aspect, source.colorspace)
        self._path_by_layout: dict[str, Path] = {}

    def _normalize_image(self, image: Image, frame: int) -> Image:
        paths = self._path_by_layout
        paths.setdefault(f"{image.shape[2]} channels of {image.dtype}", self.get_path(frame))
        if len(paths) > 1:
            layouts = " and ".join(f"{path.name} has {layout}" for layout, path in paths.items())
            raise CleanplateError(f"{layouts}: export every frame of {self.source.name} alike")
        return image


class _MatteImageClip(FileClip):
    """A matte's files, without palette colours, codec ringing or changes of channel count."""

    def _normalize_image(self, image: Image, frame: int) -> Image:
        source = self.source
        if source.has_palette(self.source_frames[frame]):  # every colour is an object's label
            colour, image = image[..., :3], image.copy()
            image[colour.min(axis=2) != colour.max(axis=2), :3] = np.iinfo(image.dtype).max
        # PNG optimisers drop the colour or the alpha of a blank frame.
        image = convert_channel_count(image, len(source.channels))
        if source.colour_ringing:
            image = convert_to_float(image).copy()
            colour_count = 3 if image.shape[2] >= 3 else 1
            for channels, ringing in (
                (image[..., :colour_count], source.colour_ringing),
                (image[..., colour_count:], source.alpha_ringing),
            ):
                channels[channels < ringing] = 0
                channels[channels > 1 - ringing] = 1
        return image


class FileMatte:
    """A matte on disk. Each file is decoded once, and the bounding box of its shape is cached."""

    def __init__(
        self,
        file_clip: FileClip,
        plate: Plate,
        frames: range,
        channel: str = "",
        invert: bool = False,
    ) -> None:
        shot, names = replace(plate.shot, frames=frames), file_clip.source.channels
        self.file_clip, self._canvas = file_clip, shot.canvas
        self._matte = Matte(file_clip, shot, channel, invert, names, plate.has_legacy_solve)
        self._crop_windows: dict[int, Window] = {}
        self._crops = ScratchFile()

    def read_window(self, frame: int, window: Window) -> Mask:
        """Return `window` of the canvas as (height, width)."""
        source_frame = self.file_clip.source_frames[frame]
        if source_frame in self._crop_windows:
            return crop_or_pad(self._crops[source_frame], self._crop_windows[source_frame], window)
        matte = self._matte.read_window(frame, self._canvas)
        crop_window = Window.from_mask(matte)
        crop_window = Window(0, 0, 1, 1) if crop_window.is_empty else crop_window
        self._crops[source_frame] = matte[crop_window.slices]
        self._crop_windows[source_frame] = crop_window
        return matte[window.slices]

    def split_labels(self, frame: int) -> dict[str, Clip]:
        """Return a matte for each colour of a palette PNG, by index; {} for any other file."""
        clip = self.file_clip
        source_frame, path = clip.source_frames[frame], clip.get_path(frame)
        if not clip.source.has_palette(source_frame) or path.suffix.lower() != ".png":
            return {}
        image = clip.source.read_frame(source_frame)[..., :3]
        mattes: dict[str, Clip] = {}
        for index, colour in enumerate(png.read_palette(path)):
            if colour.min() != colour.max() and (mask := (image == colour).all(axis=2)).any():
                mattes[str(index)] = _StillMask(mask * np.uint8(255), clip.get_data_window(frame))
        return mattes


@dataclass(frozen=True)
class _StillMask:
    mask: Mask
    data_window: Window

    def read_window(self, frame: int, window: Window) -> Mask:
        return crop_or_pad(self.mask, self.data_window, window)


class _CleanPlateClip(FileClip):
    """A clean plate with the plate's channels, as float32 that is NaN where it is transparent."""

    def __init__(self, source: Source, plate: Plate, source_frames: dict[int, int]) -> None:
        super().__init__(source, plate.shot.display, source_frames, np.nan)
        self._plate = plate
        self._images = ScratchFile()

    def read_window(self, frame: int, window: Window) -> Image:
        plate, canvas = self._plate, self._plate.shot.canvas
        if frame not in self._images:
            image, channel_count = super().read_window(frame, canvas), len(plate.source.channels)
            if not plate.has_legacy_solve:
                image = prepare_clean_plate(image, plate.read_window(frame, canvas), channel_count)
            self._images[frame] = image
        return self._images.read_rows(frame, window.y, window.height)[:, window.slices[1]]

    def _normalize_image(self, image: Image, frame: int) -> Image:
        image, channel_count = convert_to_float(image), len(self._plate.source.channels)
        is_legacy = self._plate.has_legacy_solve
        return prepare_legacy_clean_plate(image, channel_count) if is_legacy else image


def open_matte(
    path: Path, plate: Plate, threads: int, channel: str = "", invert: bool = False
) -> FileMatte:
    """Open a matte for every frame of the shot. A single image is used for all of them."""
    is_rgba_channel = channel.lower().removeprefix("rgba.") in (*CHANNEL_ABBREVIATIONS, *"rgbay")
    source = open_source(path, "" if is_rgba_channel else channel, threads)
    source = _match_source(source, plate, "the matte")
    shot, frames = plate.shot, plate.shot.frames
    if len(source.files) == 1 and path.is_file():
        source_frames, frames = dict.fromkeys(frames, source.frames[0]), frames[:1]
    else:
        offset = _find_frame_offset(source, plate)
        source.require_frames(range(frames.start + offset, frames.stop + offset))
        source_frames = {frame: frame + offset for frame in frames}
    clip = _MatteImageClip(source, shot.display, source_frames, 0)
    is_layer = source.is_numbered and not is_rgba_channel
    return FileMatte(clip, plate, frames, "" if is_layer else channel, invert)


def open_key_mask(path: Path, frame: int, plate: Plate) -> FileMatte:
    """Open the mask for `frame`: a single image, or that frame of a sequence."""
    source, source_frame = _open_single_frame(path, frame, plate, "the key")
    clip = _MatteImageClip(source, plate.shot.display, {frame: source_frame}, 0)
    return FileMatte(clip, plate, range(frame, frame + 1))


def open_clean_plate(path: Path, frame: int, plate: Plate) -> FileClip:
    """Open the clean plate for `frame`: a single image, or that frame of a sequence."""
    source, source_frame = _open_single_frame(path, frame, plate, "the clean plate")
    return _CleanPlateClip(source, plate, {frame: source_frame})


def _open_single_frame(path: Path, frame: int, plate: Plate, role: str) -> tuple[Source, int]:
    """Return the source at `path`, and its frame that corresponds to `frame` of the shot."""
    if frame not in plate.shot.frames:
        raise CleanplateError(
            f"{role} is for frame {frame}, outside the shot: "
            f"use {format_frame_list(plate.shot.frames)}"
        )
    source = _match_source(open_source(path, alone=True), plate, role)
    if len(source.files) == 1:
        return source, source.frames[0]
    offset = 0 if source.is_numbered else source.frames[0] - plate.source.frames[0]
    if frame + offset not in source.files:
        raise CleanplateError(f"{role} {path} has no frame {frame}: name a single image")
    return source, frame + offset


def _match_source(source: Source, plate: Plate, role: str) -> Source:
    """Return `source` decoded and oriented like the plate, after checking its size."""
    if plate.has_legacy_solve:
        source = source.open_legacy() or source
    orientation = plate.source.orientation
    is_stored_size = source.size == orientation.transform_size(plate.source.size)
    if source.size != plate.source.size and is_stored_size:  # its tool ignored the plate's tag
        source = ReorientedSource(source, orientation)
    if source.size != plate.source.size:
        raise CleanplateError(
            f"{role} {source.name} is {source.size[0]}x{source.size[1]} and the plate "
            f"{plate.source.size[0]}x{plate.source.size[1]}: export it at the plate's size"
        )
    return source


def _find_frame_offset(matte: Source, plate: Plate) -> int:
    """Return the number to add to a frame of the shot to get the frame of `matte`."""
    matte_frames, shot_frames = matte.frames, plate.shot.frames
    if not (matte.is_numbered and plate.source.is_numbered):  # a movie is aligned by its length
        for frames in plate.source.frames, shot_frames:
            if len(matte_frames) == len(frames):
                return matte_frames[0] - frames[0]
    if matte.is_numbered and shot_frames[0] in matte_frames and shot_frames[-1] in matte_frames:
        return 0
    raise CleanplateError(
        f"the matte {matte.name} has frames {format_frame_list(matte_frames)} and the shot "
        f"{format_frame_list(shot_frames)}: export it over the same range, give a --range, "
        "or name one unnumbered image for all frames"
    )
