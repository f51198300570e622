"""Write a result as a movie, in the plate's own planes and with its tracks and side data."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.stream import Stream
from av.video.stream import VideoStream

from cleanplate.errors import CleanplateError
from cleanplate.plugin.media import side_data
from cleanplate.plugin.media.base import UNSPECIFIED, ColourTags
from cleanplate.plugin.media.clips import Plate, RenderedFrame
from cleanplate.plugin.media.codecs import select_encoder
from cleanplate.plugin.media.encoding import FORMATS, Encoding
from cleanplate.plugin.media.fields import FIELD_ORDER_CODES, set_field_order
from cleanplate.plugin.media.movie import Movie
from cleanplate.plugin.media.movie_decoder import FIRST_FRAME, open_container
from cleanplate.plugin.media.movie_tracks import copy_tracks, filter_tags, list_other_streams
from cleanplate.plugin.media.orientation import UPRIGHT
from cleanplate.plugin.media.pixels import convert_alpha_association
from cleanplate.plugin.media.planar_format import (
    FULL_RANGE,
    LUMA_WEIGHTS,
    VIDEO_RANGE,
    PlanarFormat,
    Planes,
    guess_matrix,
)
from cleanplate.plugin.media.timecode import advance_timecode

CONSTANT_RATE_CONTAINERS = "avi", "mxf"
CHAPTER_CONTAINERS = "mov", "mp4", "matroska"
INTERLACED_ENCODER_FLAGS = {"libx264": "+ildct+ilme", "prores_ks": "+ildct"}
TRIAL_SIZE_PIXELS = 256, 128  # about the smallest that DNxHR accepts
TRIAL_PACKET_COUNT = 32  # of the copied tracks


class MovieWriter:
    """Writes `frames` as one movie. Construction fails if data would be lost unasked.

    `depth` and `channel_count` are those of the pixels to write. `is_plate` is true for the patched
    plate, and false for a matte or another view. `notes` has messages for the user.
    """

    format_name = "movie"

    def __init__(
        self,
        plate: Plate,
        encoding: Encoding,
        depth: str,
        is_plate: bool,
        channel_count: int,
        frames: Sequence[int],
    ) -> None:
        if frames[-1] - frames[0] + 1 != len(frames):
            raise CleanplateError("a movie cannot skip frames: give one range, or write a sequence")
        self._plate, self._frames, self._is_plate = plate, frames, is_plate
        self._movie = movie = plate.source if isinstance(plate.source, Movie) else None
        self._orientation = movie.orientation if movie else UPRIGHT
        self._field_order = movie.field_order if movie else ""
        self._size = self._orientation.transform_size(plate.source.size)
        bit_depth = int(encoding.select_depth(depth))
        family = "gray" if channel_count == 1 else "gbr"
        self._input_format = PlanarFormat(family, bit_depth, has_alpha=channel_count in (2, 4))
        if movie and is_plate:
            self._input_format = replace(movie.planar_format, bit_depth=bit_depth)
        streams = list_other_streams(movie) if movie else []
        self._copied_streams = [stream for stream in streams if is_plate or stream.type == "audio"]
        self.notes: list[str] = []
        self._set_encoding(encoding)
        if is_plate:
            side_data.check_conversion(plate, encoding)
        if movie or (is_plate and not plate.source.colour_tags.is_standard):
            self._check_side_data()

    def convert_frame(self, frame: int, result: RenderedFrame) -> Planes:
        """Return `result` as planes for `write_movie`. Any thread may call this."""
        planar, make_stored = self._encoder.planar_format, self._orientation.make_stored
        image = result.image[self._plate.shot.display.slices]
        if result.plate is None:
            image = convert_alpha_association(image, False, planar.has_alpha)
            return planar.encode_image(make_stored(image))
        if not (self._movie and self._patches_planes):
            return planar.encode_image(make_stored(self._plate.convert_alpha(image, self)))
        planes = self._movie.read_planes(frame)
        planes = planar.patch_planes(planes, make_stored(result.plate), make_stored(image))
        if self._plate.needs_opaque_alpha(self.format_name):
            return [*planes[:-1], np.full_like(planes[-1], 2**planar.bit_depth - 1)]
        return planes

    def write_movie(self, path: Path, frame_planes: Iterable[Planes], threads: int) -> None:
        """Encode `frame_planes`, the result of `convert_frame` for each frame in order."""
        try:
            self._mux_streams(path, zip(self._frames, frame_planes, strict=True), threads)
        except OSError:
            raise
        except (av.FFmpegError, ValueError) as error:
            raise CleanplateError(
                f"cannot write this video as {self._encoder.name} in {self._encoding.suffix} "
                f"({error}): write .mov or .mkv, or name another --codec"
            ) from None

    def _set_encoding(self, encoding: Encoding) -> None:
        movie = self._movie if self._is_plate else None
        plate_codec = movie.stream.codec_context.name if movie else ""
        width, height = self._size
        field_size = (width, height // 2 if self._field_order else height)
        self._encoding = encoding
        self._encoder = select_encoder(encoding, self._input_format, field_size, plate_codec)
        planar = self._encoder.planar_format
        self._patches_planes = movie is not None and movie.planar_format == planar
        self.has_straight_alpha = planar.has_alpha or self._plate.source.has_straight_alpha

    def _check_side_data(self) -> None:
        """Raise CleanplateError, naming a container that would work, if anything would be lost."""
        encoding, movie = self._encoding, self._movie
        if movie and self._is_plate and len(self._frames) < len(movie.frames):
            contexts = [stream.codec_context for stream in movie.video_streams[1:]]
            if not all(context and context.codec.intra_only for context in contexts):
                raise CleanplateError(
                    f"the other video tracks of {movie.name} cannot be trimmed without encoding "
                    "them again: write every frame, or write a sequence"
                )
        losses = self._find_losses()
        essential = [s for s in self._copied_streams if s.type in ("video", "audio", "subtitle")]
        if losses and len(essential) < len(self._copied_streams):
            self._copied_streams = essential
            losses = self._find_losses()
            self.notes.append("The plate's data tracks and attachments cannot be copied")
        if losses:
            alternatives = []
            for suffix in ".mov", ".mkv", ".mp4":
                has_codec = encoding.codec.partition(":")[0] in FORMATS[suffix].codecs
                self._set_encoding(Encoding(suffix, encoding.depth, encoding.codec * has_codec))
                alternatives += [] if self._find_losses() else [suffix]
            raise CleanplateError(
                f"{encoding.suffix} with {encoding.codec or 'a lossless codec'} cannot hold the "
                f"plate's {' or '.join(losses)}: write {' or '.join(alternatives) or 'a sequence'}"
            )
        if not (movie and self._is_plate):
            return
        if len(movie.video_streams) > 1:
            self.notes.append("Patching the first video track; the others are copied unchanged")
        if movie.has_cover_art:
            self.notes.append(side_data.COVER_ART_NOTE)
        if movie.container.chapters() and encoding.format.name not in CHAPTER_CONTAINERS:
            self.notes.append(
                f"{encoding.suffix} does not store the plate's chapters: "
                "write .mov or .mkv if they are needed"
            )
        if movie.first_frame.side_data.get("MASTERING_DISPLAY_METADATA"):
            self.notes.append("The plate's HDR mastering display metadata cannot be copied")

    def _find_losses(self) -> list[str]:
        """Write a small trial movie, and return the names of what does not survive reading it."""
        planar, movie = self._encoder.planar_format, self._movie
        blank = planar.encode_image(np.zeros((*TRIAL_SIZE_PIXELS[::-1], 3), np.float32))
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"trial{self._encoding.suffix}")
            try:
                self._mux_streams(path, [(n, blank) for n in self._frames[:2]], 1, is_trial=True)
                trial = Movie(path, 1)
            except (av.FFmpegError, ValueError, CleanplateError) as error:
                if isinstance(error, OSError):
                    raise
                kinds = " or ".join(sorted({stream.type for stream in self._copied_streams}))
                return [f"{kinds} tracks" if kinds else "frame rate or pixel format"]
            stream_count = len(list_other_streams(trial))
            losses = {"other tracks": stream_count < len(self._copied_streams)}
            source, decoded = self._plate.source, trial.planar_format
            losses["rotation"] = trial.orientation != self._orientation
            if self._encoding.format.name in CONSTANT_RATE_CONTAINERS and movie:
                losses["variable frame times"] = movie.has_variable_rate(self._frames)
            if self._is_plate and not self._encoding.permits_loss:
                losses["alpha"] = planar.has_alpha and not decoded.has_alpha
                losses["field order"] = trial.field_order != self._field_order
                losses["pixel aspect"] = abs(trial.pixel_aspect / source.pixel_aspect - 1) > 0.01
                losses["colour tags"] = self._loses_colour_tags(trial)
            trial.close_files()
        return [name for name, is_lost in losses.items() if is_lost]

    def _loses_colour_tags(self, trial: Movie) -> bool:
        """Return whether a reader of `trial`, at the real size, would see other colours."""
        planar, tags = self._encoder.planar_format, self._plate.source.colour_tags
        matrix = trial.first_frame.colorspace
        weights = LUMA_WEIGHTS.get(matrix) or LUMA_WEIGHTS[guess_matrix(*self._size)]
        is_legacy = self._plate.source.is_legacy
        return (
            (not tags.is_standard and trial.colour_tags != tags)
            or trial.planar_format.is_full_range != planar.is_full_range
            or (planar.family == "yuv" and weights != LUMA_WEIGHTS[planar.matrix] and not is_legacy)
        )

    def _mux_streams(
        self,
        path: Path,
        numbered_planes: Iterable[tuple[int, Planes]],
        threads: int,
        is_trial: bool = False,
    ) -> None:
        container_name, options = self._encoding.format.name, {"fflags": "bitexact"}
        if container_name in ("mov", "mp4"):
            options["movflags"] = "write_colr+use_metadata_tags"
        with ExitStack() as stack:
            output = av.open(str(path.absolute()), "w", container_name, options=options)
            stack.enter_context(output)
            video = self._add_video(output, TRIAL_SIZE_PIXELS if is_trial else self._size, threads)
            packets: Iterator[av.Packet[Stream]] = iter(())
            if self._movie:
                container = stack.enter_context(open_container(self._movie.name))
                indices = [stream.index for stream in self._copied_streams]
                packets = copy_tracks(self._movie, container, output, indices, self._frames)
                packets = islice(packets, TRIAL_PACKET_COUNT if is_trial else None)
            packet = next(packets, None)
            for frame, planes in numbered_planes:
                video_frame = self._create_video_frame(frame, planes, video)
                output.mux(video.encode(video_frame))
                while packet and _get_seconds(packet) <= _get_seconds(video_frame):
                    output.mux(packet)
                    packet = next(packets, None)
            output.mux(video.encode(None))
            output.mux([packet, *packets] if packet else [])

    def _add_video(
        self, output: OutputContainer, size: tuple[int, int], threads: int
    ) -> VideoStream:
        source, movie, encoder = self._plate.source, self._movie, self._encoder
        planar, options = encoder.planar_format, dict(encoder.options)
        if "x265-params" in options:  # x265 sizes its own thread pool by the core count
            options["x265-params"] += f":pools={threads}"
        if self._field_order and encoder.name in INTERLACED_ENCODER_FLAGS:
            options["flags"] = INTERLACED_ENCODER_FLAGS[encoder.name]
        if self._field_order and encoder.name == "libx264":  # else its first frame is always tff
            options["x264-params"] = f"{self._field_order}=1"
        video = output.add_stream(encoder.name, source.frame_rate, options)
        assert isinstance(video, VideoStream)
        context = video.codec_context
        context.width, context.height = size
        context.pix_fmt, context.thread_count = encoder.pixel_format_name, threads
        aspect = Fraction(source.pixel_aspect).limit_denominator(10_000)
        context.sample_aspect_ratio = 1 / aspect if self._orientation.transpose else aspect
        context.color_range = FULL_RANGE if planar.is_full_range else VIDEO_RANGE
        context.colorspace = {"yuv": planar.matrix, "gbr": 0}.get(planar.family, UNSPECIFIED)
        tags = source.colour_tags if movie or self._is_plate else ColourTags()
        context.color_primaries, context.color_trc = tags
        if movie is None:
            return video
        if self._patches_planes:
            context.colorspace = movie.first_frame.colorspace
            context.chroma_sample_location = movie.first_frame.chroma_location
        context.field_order = movie.stream.codec_context.field_order
        codes = FIELD_ORDER_CODES.get(self._field_order)
        if codes and context.field_order not in codes:
            context.field_order = codes[0]
        if self._encoding.format.name not in CONSTANT_RATE_CONTAINERS:
            video.time_base = context.time_base = movie.time_base
        if movie.display_matrix:
            video.set_display_matrix(movie.display_matrix)
        output.metadata.update(filter_tags(movie.container.metadata))
        video.metadata.update(filter_tags(movie.stream.metadata))
        owners = movie.container, *movie.container.streams
        all_tags = [item for owner in owners for item in owner.metadata.items()]
        if timecode := next((value for name, value in all_tags if name.lower() == "timecode"), ""):
            timecode = advance_timecode(timecode, self._frames[0] - FIRST_FRAME, source.frame_rate)
            output.metadata["timecode"] = video.metadata["timecode"] = timecode
        return video

    def _create_video_frame(self, frame: int, planes: Planes, video: VideoStream) -> av.VideoFrame:
        context, movie, first_frame = video.codec_context, self._movie, self._frames[0]
        result = self._encoder.planar_format.create_frame(planes).reformat(format=context.pix_fmt)
        result = set_field_order(result, self._field_order)
        result.colorspace, result.color_range = context.colorspace, context.color_range
        result.color_primaries, result.color_trc = context.color_primaries, context.color_trc
        result.pts, result.time_base = frame - first_frame, 1 / self._plate.source.frame_rate
        if movie and self._encoding.format.name not in CONSTANT_RATE_CONTAINERS:
            start = movie.get_seconds(first_frame) if first_frame != FIRST_FRAME else 0
            result.pts = round((movie.get_seconds(frame) - start) / movie.time_base)
            result.time_base = movie.time_base
        return result


def _get_seconds(timed: av.Packet[Stream] | av.VideoFrame) -> Fraction:
    return (timed.pts or 0) * timed.time_base
