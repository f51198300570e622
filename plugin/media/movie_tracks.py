"""Copy a movie's other tracks, chapters and tags to an output, without decoding them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction

import av
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from cleanplate.plugin.media.movie import Movie

# Tags that describe the plate's encoding, and would be false of the output.
ENCODING_TAGS = re.compile(
    r"(?i)encoder|duration|timecode|alpha_mode|bps.*|number_of_.*|_stat.*|.*_brands?|minor_.*"
)


def filter_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return the `tags` that remain true after encoding again."""
    return {name: value for name, value in tags.items() if not ENCODING_TAGS.fullmatch(name)}


def list_other_streams(movie: Movie) -> list[Stream]:
    """Return the streams besides the decoded one, without cover art, timecode and chapters."""
    chapter_count = len(movie.container.chapters())
    return [
        stream
        for stream in movie.container.streams
        if stream.index != movie.stream.index
        and not stream.disposition & Disposition.attached_pic
        and not (stream.type == "data" and "timecode" in stream.metadata)
        and not (stream.type == "data" and chapter_count and stream.frames == chapter_count)
    ]


def copy_tracks(
    movie: Movie,
    container: InputContainer,
    output: OutputContainer,
    stream_indices: Sequence[int],
    frames: Sequence[int],
) -> Iterator[av.Packet[Stream]]:
    """Add streams of `container`, a new handle on `movie`, and its chapters to `output`.

    Return the packets to mux: those that overlap `frames`, retimed if the start is trimmed.
    """
    start = movie.get_seconds(frames[0]) if frames[0] != movie.frames[0] else None
    end = movie.get_seconds(frames[-1] + 1) if frames[-1] != movie.frames[-1] else None

    def overlaps_frames(first: int, last: int, time_base: Fraction) -> bool:
        is_before = start is not None and last * time_base <= start
        return not is_before and (end is None or first * time_base < end)

    streams = [container.streams[index] for index in stream_indices]
    copies: dict[int, Stream] = {}
    for stream in streams:
        copies[stream.index] = copy = output.add_stream_from_template(stream, opaque=True)
        copy.metadata.update(filter_tags(stream.metadata))
        copy.disposition = stream.disposition
    chapters = []
    for chapter in container.chapters():
        time_base = Fraction(1) * (chapter["time_base"] or 1)
        if overlaps_frames(chapter["start"], chapter["end"], time_base):
            shift = round((start or 0) / time_base)
            last = chapter["end"] if end is None else min(chapter["end"], round(end / time_base))
            chapter["start"], chapter["end"] = max(chapter["start"] - shift, 0), last - shift
            chapters.append(chapter)
    output.set_chapters(chapters)

    def read_packets() -> Iterator[av.Packet[Stream]]:
        for packet in container.demux(tuple(streams)) if streams else ():
            time = packet.dts if packet.pts is None else packet.pts
            if time is None or not packet.size:
                continue
            time_base = Fraction(1) * packet.time_base
            if overlaps_frames(time, time + (packet.duration or 0), time_base):
                shift = round((start or 0) / time_base)
                packet.pts = time - shift
                packet.dts = None if packet.dts is None else packet.dts - shift
                packet.stream = copies[packet.stream_index]
                yield packet

    return read_packets()
