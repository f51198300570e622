"""Resolve the name of an image sequence: a pattern, a directory or the file of one frame."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cleanplate.errors import CleanplateError

IMAGE_SUFFIXES = {".exr", ".sxr", ".dpx", ".cin", ".png", ".tif", ".tiff", ".tga", ".bmp"}
IMAGE_SUFFIXES |= {".jpg", ".jpeg", ".webp", ".hdr", ".sgi", ".rgb", ".ppm", ".pgm", ".psd"}
MOVIE_SUFFIXES = {".mov", ".mp4", ".m4v", ".mkv", ".mxf", ".avi", ".webm", ".mts", ".m2ts"}

# fileseq's parser rejects names such as "take #2", and reads # as four digits.
_FRAME_TOKEN = re.compile(r"#+|@+|%0?\d?d|\$F\d?")
# A minus is a sign only after a separator, and v003 is a version, not a frame.
_NUMBERED_FILE = re.compile(
    r"(.*?)((?:(?<![^._ -])-)?(?<!\d)(?<![._ -][vV])\d+)(\.[^.]+)", re.DOTALL
)


@dataclass(frozen=True)
class Pattern:
    """The file names of a sequence: `prefix`, a frame number of `padding` digits, `suffix`."""

    directory: Path
    prefix: str
    padding: int
    suffix: str

    @staticmethod
    def parse_pattern(path: Path) -> "Pattern | None":
        """Parse a name with ####, @@@@, %04d or $F4; return None if it has no such token.

        The last token is used. One that runs into a word, as in @2x or #2, ranks below the rest.
        """
        name = path.name
        token = max(
            _FRAME_TOKEN.finditer(name),
            key=lambda match: (not name[match.end() :][:1].isalnum(), match.start()),
            default=None,
        )
        if token is None:
            return None
        padding = len(token[0]) if token[0][0] in "#@" else int(token[0].strip("%d$F") or 1)
        return Pattern(path.parent, name[: token.start()], padding, name[token.end() :])

    @staticmethod
    def parse_frame_path(path: Path) -> "Pattern | None":
        """Return the pattern that a numbered file belongs to, or None if it has no number."""
        if not (match := _NUMBERED_FILE.fullmatch(path.name)):
            return None
        prefix, number, suffix = match.groups()
        return Pattern(path.parent, prefix, len(number), suffix)

    @property
    def name(self) -> str:
        return f"{self.prefix}{'#' * self.padding}{self.suffix}"

    def __str__(self) -> str:
        return str(self.directory / self.name)

    def get_path(self, frame: int) -> Path:
        """Return the path of `frame`, whether or not it exists."""
        return self.directory / f"{self.prefix}{frame:0{self.padding}d}{self.suffix}"

    def find_files(self) -> dict[int, Path]:
        """Return the existing files by frame, in order. Padding only resolves duplicates."""
        prefix, suffix = (re.escape(_compose_accents(text)) for text in (self.prefix, self.suffix))
        file_name = re.compile(f"{prefix}(-?[0-9]+)(?i:{suffix})")
        names_by_frame: dict[int, list[str]] = {}
        for name in _list_names(self.directory):
            if match := file_name.fullmatch(_compose_accents(name)):
                names_by_frame.setdefault(int(match[1]), []).append(name)
        files = {}
        for frame, names in sorted(names_by_frame.items()):
            if len(names) > 1 and self.get_path(frame).name not in names:
                raise CleanplateError(
                    f"{' and '.join(names)} in {self.directory} are both frame {frame}: "
                    "move one away"
                )
            files[frame] = self.directory / names[0] if len(names) == 1 else self.get_path(frame)
        return files


def find_frame_files(path: Path) -> dict[int, Path]:
    """Return the files of the sequence at `path` by frame. An unnumbered image is frame 1."""
    if path.is_dir():
        return _find_only_sequence(path).find_files()
    if path.is_file():
        pattern = Pattern.parse_frame_path(path)
        return pattern.find_files() if pattern else {1: path}
    pattern = Pattern.parse_pattern(path)
    if pattern and (files := pattern.find_files()):
        return files
    alternatives = ", ".join(other.name for other in _find_sequences(path.parent)[:3])
    suggested_fix = f"that directory has {alternatives}" if alternatives else "check the name"
    raise CleanplateError(f"no file matches {path}: {suggested_fix}")


def is_directory_path(path: Path) -> bool:
    """Return whether an output `path` is a directory, or has no suffix but a version (.v2)."""
    return path.is_dir() or bool(re.fullmatch(r"(\.[vV]?\d+)?", path.suffix))


def format_frame_list(frames: Iterable[int]) -> str:
    """Return `frames` as ranges, such as 1001-1004,1007."""
    import fileseq

    return str(fileseq.FrameSet(sorted(frames)))


def _find_only_sequence(directory: Path) -> Pattern:
    patterns = _find_sequences(directory)
    if len(patterns) == 1:
        return patterns[0]
    if patterns:
        names = ", ".join(pattern.name for pattern in patterns[:4])
        raise CleanplateError(f"{directory} holds several sequences ({names}): name one of them")
    raise CleanplateError(f"{directory} holds no numbered images: name a sequence or a movie")


def _find_sequences(directory: Path) -> list[Pattern]:
    patterns: dict[tuple[str, str], Pattern] = {}
    for name in _list_names(directory):
        pattern = Pattern.parse_frame_path(directory / name)
        if pattern and pattern.suffix.lower() in IMAGE_SUFFIXES and not name.startswith("."):
            patterns.setdefault((pattern.prefix, pattern.suffix.lower()), pattern)
    return list(patterns.values())


def _list_names(directory: Path) -> list[str]:
    return sorted(os.listdir(directory)) if directory.is_dir() else []  # noqa: PTH208


def _compose_accents(text: str) -> str:
    """Return `text` in NFC: macOS stores file names decomposed, and keyboards type NFC."""
    return unicodedata.normalize("NFC", text)
