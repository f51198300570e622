"""Read a movie and its side data. Each frame is decoded once and cached on disk."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from av.stream import Disposition

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.scratch import DiskCachedClip
from cleanplate.errors import CleanplateError
from cleanplate.plugin import limits
from cleanplate.plugin.mattes import DEFAULT_CHANNEL_NAMES
from cleanplate.plugin.media.base import LOSSY_RINGING, ColourTags, Source
from cleanplate.plugin.media.fields import detect_field_order
from cleanplate.plugin.media.movie_decoder import (
    FIRST_FRAME,
    MovieDecoder,
    get_alpha_decoder_name,
    open_container,
)
from cleanplate.plugin.media.orientation import Orientation
from cleanplate.plugin.media.planar_format import PlanarFormat, Planes

MEZZANINE_RINGING = {"prores": 0.03, "dnxhd": 0.03}  # fractions of white, by codec
MAX_JITTER_FRAMES = 0.25  # the timing error up to which a frame rate counts as constant


class Movie(Source):
    """The first video track of the file at `path`, decoded on `threads` threads."""

    format_name = "movie"
    colorspace = "srgb_tx"
    is_numbered = False

    def __init__(self, path: Path, threads: int, is_legacy: bool = False) -> None:
        self.name, self._threads, self.is_legacy = path, threads, is_legacy
        self.container = open_container(path)
        self.video_streams = [
            stream
            for stream in self.container.streams.video
            if not stream.disposition & Disposition.attached_pic
        ]
        self.has_cover_art = len(self.video_streams) < len(self.container.streams.video)
        if not self.video_streams or self.video_streams[0].codec_context is None:
            raise CleanplateError(f"{path} has no video that FFmpeg decodes: export it again")
        self.stream = stream = self.video_streams[0]
        context = stream.codec_context
        limits.check_size(context.width, context.height, str(path))
        frame_rate = stream.guessed_rate or stream.average_rate or 24
        self.frame_rate = Fraction(frame_rate.numerator, frame_rate.denominator)
        self._decoder = decoder = MovieDecoder(path, stream, self.frame_rate, threads, is_legacy)
        self.timestamps, self.time_base = decoder.timestamps, decoder.time_base
        self.files = dict.fromkeys(range(FIRST_FRAME, FIRST_FRAME + len(self.timestamps)), path)
        self.first_frame = first = decoder.first_frame
        self.planar_format = planar = decoder.planar_format
        self.display_matrix: list[int] | None = None
        if matrix := first.side_data.get("DISPLAYMATRIX") or context.coded_side_data.get(
            "display_matrix"
        ):
            self.display_matrix = np.frombuffer(bytes(matrix), np.int32).tolist()
            self.orientation = Orientation.from_display_matrix(self.display_matrix)
        self.size = self.orientation.transform_size((first.width, first.height))
        self.chroma_step = self.orientation.transform_size(planar.get_step(1))
        exponent = -1 if self.orientation.transpose else 1
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1) ** exponent
        self.field_order = detect_field_order(first, context.field_order)
        self.colour_tags = ColourTags(first.color_primaries, first.color_trc)
        self.channels = list(DEFAULT_CHANNEL_NAMES[planar.channel_count])
        self.depth, self.is_exact = str(planar.bit_depth), planar.is_exact
        self.has_straight_alpha = planar.has_alpha
        if context.codec.lossy:
            self.colour_ringing = MEZZANINE_RINGING.get(context.codec.name, LOSSY_RINGING)
        self.alpha_ringing = LOSSY_RINGING * bool(get_alpha_decoder_name(stream))
        self._plane_shapes = [
            planar.get_plane_shape(index, first.width, first.height)
            for index in range(planar.channel_count)
        ]
        self._plane_ends = np.cumsum([rows * columns for rows, columns in self._plane_shapes])
        self._row_window = Window(0, 0, int(self._plane_ends[-1]), 1)
        self._disk_cache = DiskCachedClip(decoder, self._row_window)

    def read_planes(self, frame: int) -> Planes:
        """Return the codes of `frame` in stored orientation."""
        row = self._disk_cache.read_window(frame - FIRST_FRAME, self._row_window)[0]
        flat_planes = np.split(row, self._plane_ends[:-1])
        return list(map(np.reshape, flat_planes, self._plane_shapes))

    def read_frame(self, frame: int) -> Image:
        image = self.planar_format.decode_planes(self.read_planes(frame))
        return np.ascontiguousarray(self.orientation.make_upright(image))

    def open_legacy(self) -> Source | None:
        is_same = PlanarFormat.from_frame(self.first_frame, is_legacy=True) == self.planar_format
        if self.is_legacy or (is_same and not get_alpha_decoder_name(self.stream)):
            return None
        return Movie(self.name, self._threads, is_legacy=True)

    def close_files(self) -> None:
        """Release the file, so that Windows can delete it. The movie cannot be read afterwards."""
        self.container.close()
        self._decoder.container.close()

    def get_seconds(self, frame: int) -> Fraction:
        """Return the presentation time of `frame`."""
        return self.timestamps[frame - FIRST_FRAME] * self.time_base

    def has_variable_rate(self, frames: Sequence[int]) -> bool:
        """Return whether `frame_rate` would display any of `frames` at the wrong time."""
        offsets = [self.get_seconds(frame) * self.frame_rate - frame for frame in frames]
        return max(offsets) - min(offsets) > MAX_JITTER_FRAMES
