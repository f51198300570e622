"""Select the reader for a path. Each reader's library is imported on first use."""

from pathlib import Path

from cleanplate.plugin.media.base import Source
from cleanplate.plugin.media.names import MOVIE_SUFFIXES, find_frame_files

__all__ = ["Source", "open_source"]


def open_source(path: Path, layer: str = "", threads: int = 1, alone: bool = False) -> Source:
    """Open a movie, or the sequence that a pattern, a directory or one frame's file names.

    `layer` names an EXR layer, part, view or channel. With `alone`, a numbered image is opened as
    frame 1, without the rest of its sequence.
    """
    if path.suffix.lower() in MOVIE_SUFFIXES:
        from cleanplate.plugin.media.movie import Movie

        return Movie(path, threads)
    from cleanplate.plugin.media.images import ImageSequence

    files = {1: path} if alone and path.is_file() else find_frame_files(path)
    return ImageSequence(path, files, layer)
