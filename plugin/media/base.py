"""The interface that image sequences and movies share."""

from abc import ABC, abstractmethod
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.names import format_frame_list
from cleanplate.plugin.media.orientation import UPRIGHT, Orientation

UNSPECIFIED = 2  # ITU-T H.273's code for a colour tag that is not set
LOSSY_RINGING = 0.1  # the error of a delivery codec beside an edge, as a fraction of white


class ColourTags(NamedTuple):
    """ITU-T H.273 code points, as in movies and PNG's cICP chunk."""

    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED

    @property
    def is_standard(self) -> bool:
        """Whether an untagged copy looks right: BT.709 or SD primaries, and an SDR gamma."""
        return self.primaries in (0, 1, 2, 5, 6, 7) and self.transfer not in (8, 9, 10, 16, 17, 18)


class Source(ABC):
    """Frames on disk, read upright. Windows are relative to the display window's top left."""

    name: Path
    format_name: str  # OpenImageIO's name for the file format, or "movie"
    files: dict[int, Path]  # by frame, in order; a sequence may have gaps
    size: tuple[int, int]  # the display window's width and height
    channels: list[str]  # the names of those that `read_frame` returns
    depth: str  # a key of encoding.DEPTH_DTYPES
    pixel_aspect: float = 1.0
    frame_rate: Fraction = Fraction(24)
    orientation: Orientation = UPRIGHT
    colorspace: str = ""  # an OpenColorIO name
    colour_tags: ColourTags = ColourTags()
    chromaticities: tuple[float, ...] = ()  # OpenEXR's: x and y of red, green, blue and white
    chroma_step: tuple[int, int] = 1, 1  # the pixels per chroma sample, in x and y
    colour_ringing: float = 0  # the largest codec error beside an edge, as a fraction of white
    alpha_ringing: float = 0
    has_custom_profile: bool = False  # an ICC profile for RGB other than sRGB
    has_straight_alpha: bool = False  # colour is not premultiplied
    has_other_channels: bool = False  # the files hold channels or parts besides `channels`
    is_numbered: bool = True  # a movie's frames have no numbers of their own
    is_exact: bool = True  # `read_frame` returns the stored values, which it cannot for YUV
    is_legacy: bool = False  # decoded as release 0.1.0 did, for a solve that it saved

    @property
    def frames(self) -> range:
        return range(next(iter(self.files)), next(reversed(self.files)) + 1)

    @property
    def has_alpha(self) -> bool:
        return len(self.channels) in (2, 4)

    def require_frames(self, frames: range) -> None:
        """Raise CleanplateError if any of `frames` has no file."""
        if missing := [frame for frame in frames if frame not in self.files]:
            raise CleanplateError(
                f"{self.name} has a gap at frame {format_frame_list(missing):.60}: "
                "restore what is missing, or give a --range without it"
            )

    def get_data_window(self, frame: int) -> Window:
        """Return the window in which `frame` has pixels."""
        return Window(0, 0, *self.size)

    def has_palette(self, frame: int) -> bool:
        """Return whether the colours of `frame` are stored as palette indices."""
        return False

    def read_rows(self, frame: int, first_row: int, row_count: int) -> tuple[int, Image]:
        """Return (index of the first row, image) for at least these rows of the data window."""
        return 0, self.read_frame(frame)

    @abstractmethod
    def read_frame(self, frame: int) -> Image:
        """Return the data window, (height, width, channels), as uint8, uint16, half or float."""

    def open_legacy(self) -> "Source | None":
        """Return these files as release 0.1.0 decoded them, or None if that is the same."""
        return None


class ReorientedSource(Source):
    """The display window of an untagged `source`, made upright with another file's orientation."""

    def __init__(self, source: Source, orientation: Orientation) -> None:
        vars(self).update(vars(source), is_numbered=source.is_numbered)
        self._source, self.orientation = source, orientation
        self.size = orientation.transform_size(source.size)

    def has_palette(self, frame: int) -> bool:
        return self._source.has_palette(frame)

    def read_frame(self, frame: int) -> Image:
        source = self._source
        display = Window(0, 0, *source.size)
        image = crop_or_pad(source.read_frame(frame), source.get_data_window(frame), display)
        return self.orientation.make_upright(image).copy()


def create_damage_error(path: Path, reason: str | None) -> CleanplateError:
    """Return the error for a file that cannot be decoded."""
    return CleanplateError(
        f"cannot read {path}, which may be truncated or damaged ({reason}): export it again"
    )
