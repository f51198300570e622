"""Decode the frames of a video stream in any order, from any thread."""

import bisect
import threading
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.base import create_damage_error
from cleanplate.plugin.media.planar_format import PlanarFormat

FIRST_FRAME = 1  # as Nuke, Natron and FFmpeg number a movie
# FFmpeg's native decoders ignore the alpha stream that WebM stores beside each packet.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def open_container(path: Path) -> InputContainer:
    """Open a local movie file for reading."""
    if not path.is_file():
        raise CleanplateError(f"no file matches {path}: check the name")
    try:
        # An absolute path is never parsed as a URL, and a playlist may not name a server.
        return av.open(str(path.absolute()), options={"protocol_whitelist": "file"})
    except av.FFmpegError as error:
        raise create_damage_error(path, error.strerror) from None


def get_alpha_decoder_name(stream: VideoStream) -> str | None:
    """Return the decoder that the alpha of `stream` requires, or None if the default suffices."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return ALPHA_DECODERS.get(stream.codec_context.name) if tags.get("alpha_mode") == "1" else None


class MovieDecoder:
    """A clip whose frames, indexed from 0, are one row each: the planes concatenated."""

    def __init__(
        self, path: Path, stream: VideoStream, frame_rate: Fraction, threads: int, is_legacy: bool
    ) -> None:
        self._path, self._stream_index, self._frame_rate = path, stream.index, frame_rate
        self._decoder_name = None if is_legacy else get_alpha_decoder_name(stream)
        self._threads = threads
        self._reorder_frames = threads + 2  # how far out of order parallel callers request frames
        self._lock = threading.Lock()
        self._recent_frames: dict[int, Image] = {}
        self.time_base = Fraction(1) * (stream.time_base or 1)  # seconds per unit of `timestamps`
        try:
            self._open_stream()
            self._index_packets()
            self._seek_keyframe(0)
            self.first_frame = self._decode_next()
        except av.FFmpegError as error:
            raise create_damage_error(path, error.strerror) from None
        self.planar_format = PlanarFormat.from_frame(self.first_frame, is_legacy)
        self._cache_frame(self.first_frame)

    def read_window(self, frame: int, window: Window) -> Image:
        """Return the (1, sample count) codes of the frame with index `frame`."""
        with self._lock:
            try:
                if frame not in self._recent_frames:
                    keyframe = self._keyframes[bisect.bisect_right(self._keyframes, frame) - 1]
                    if frame <= self._position or keyframe > self._position + self._reorder_frames:
                        self._seek_keyframe(keyframe)
                while frame not in self._recent_frames:
                    self._cache_frame(self._decode_next())
                    if self._position > frame and frame not in self._recent_frames:
                        reason = f"frame {frame + FIRST_FRAME} does not decode"
                        raise create_damage_error(self._path, reason)
            except av.FFmpegError as error:
                raise create_damage_error(self._path, error.strerror) from None
            return self._recent_frames[frame]

    def _index_packets(self) -> None:
        """List the timestamp of each frame and the keyframes, without decoding."""
        stream, entries = self._stream, self._stream.index_entries
        if stream.codec_context.codec.intra_only and 0 < stream.frames == len(entries):
            # Intra-only movies such as ProRes are too large to demux for this.
            packets = [(entry.timestamp, True, entry.is_discard) for entry in entries]
            if entries[-1].pos + entries[-1].size > self._path.stat().st_size:
                packets.pop()
        else:
            demuxed = (packet for packet in self.container.demux(stream) if packet.size)
            packets = [(p.pts, p.is_keyframe, p.is_discard) for p in demuxed]  # type: ignore[misc]
        displayed = [(time, is_key) for time, is_key, is_discarded in packets if not is_discarded]
        self._has_timestamps = len({time for time, _ in displayed} - {None}) == len(displayed)
        if self.container.format.name == "avi" and stream.codec_context.has_b_frames:
            self._has_timestamps = False  # AVI stores only the decoding order
        if self._has_timestamps:
            displayed.sort()
            self.timestamps = [time for time, _ in displayed]
            self._keyframes = [0, *(index for index, (_, is_key) in enumerate(displayed) if is_key)]
        else:
            frame_duration = 1 / (self._frame_rate * self.time_base)
            self.timestamps = [round(index * frame_duration) for index in range(len(displayed))]
            self._keyframes = [0]
        self._index_by_timestamp = {time: index for index, time in enumerate(self.timestamps)}
        expected_count = max(len(entries), self._estimate_frame_count() - 1)
        if not displayed or len(packets) < expected_count:
            reason = f"it holds {len(packets)} frames of {expected_count or 'none'}"
            raise create_damage_error(self._path, reason)

    def _estimate_frame_count(self) -> int:
        """Return the frame count that Matroska's DURATION tag implies, or 0 without the tag."""
        try:
            hours, minutes, seconds = map(float, self._stream.metadata["DURATION"].split(":"))
        except (KeyError, ValueError):
            return 0
        last_seconds = float((self.timestamps[-1] if self.timestamps else 0) * self.time_base)
        remaining_seconds = (hours * 60 + minutes) * 60 + seconds - last_seconds
        return len(self.timestamps) + int(remaining_seconds * self._frame_rate) - 1

    def _seek_keyframe(self, keyframe: int) -> None:
        """Seek to `keyframe` or earlier. Some containers seek by decoding time, and overshoot."""
        timestamp = self.timestamps[keyframe]
        for target in (timestamp, timestamp - round(1 / self.time_base)) if keyframe else ():
            with suppress(av.FFmpegError, CleanplateError):
                self.container.seek(target, stream=self._stream)
                self._frames = self._decode_packets()
                frame = self._decode_next()
                if self._position <= keyframe and frame.key_frame:
                    self._cache_frame(frame)
                    return
        self.container.close()
        self._open_stream()

    def _open_stream(self) -> None:
        self.container = open_container(self._path)
        videos = self.container.streams.video
        self._stream = next(video for video in videos if video.index == self._stream_index)
        context = self._stream.codec_context
        context.thread_count, context.thread_type = self._threads, "SLICE"
        self._frames = self._decode_packets()
        self._position = -1  # the index of the last decoded frame

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        """Return an iterator over the frames from the container's current position."""
        if not self._decoder_name:
            return self.container.decode(self._stream)
        decoder = av.CodecContext.create(self._decoder_name, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.thread_count = self._threads
        for tag in "colorspace", "color_range", "color_primaries", "color_trc":
            setattr(decoder, tag, getattr(self._stream.codec_context, tag))
        packets = self.container.demux(self._stream)
        return (frame for packet in packets for frame in decoder.decode(packet))

    def _decode_next(self) -> av.VideoFrame:
        for frame in self._frames:
            if frame.is_corrupt:
                raise create_damage_error(self._path, "a frame is corrupt")
            if not self._has_timestamps:
                self._position += 1
                return frame
            if frame.pts is not None and frame.pts in self._index_by_timestamp:
                self._position = self._index_by_timestamp[frame.pts]
                return frame
        raise create_damage_error(self._path, "it ends early")

    def _cache_frame(self, frame: av.VideoFrame) -> None:
        if (frame.width, frame.height) != (self.first_frame.width, self.first_frame.height):
            raise CleanplateError(f"{self._path} changes size midway: export it at one size")
        planes = self.planar_format.extract_planes(frame)
        self._recent_frames[self._position] = np.hstack([plane.ravel() for plane in planes])[None]
        if len(self._recent_frames) > 2 * self._reorder_frames:
            del self._recent_frames[next(iter(self._recent_frames))]
