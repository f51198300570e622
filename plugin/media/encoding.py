"""Output file formats, and the depth and codec that the user requested."""

from dataclasses import dataclass
from typing import NamedTuple

from cleanplate.errors import CleanplateError

DEPTH_DTYPES = {"8": "uint8", "10": "uint16", "12": "uint16", "16": "uint16"}
DEPTH_DTYPES |= {"half": "float16", "float": "float32"}


class Format(NamedTuple):
    """A writable file format."""

    name: str  # as OpenImageIO or FFmpeg knows it
    depths: str  # separated by spaces, narrowest first
    codecs: str = ""  # separated by spaces
    is_movie: bool = False


_EXR = Format("openexr", "half float", "none rle zips zip piz pxr24 b44 b44a dwaa dwab")
_TIFF = Format("tiff", "8 16 float", "none zip lzw packbits")
_JPEG = Format("jpeg", "8", "jpeg")
_MP4 = Format("mp4", "8 10 12 16", "ffv1 h264 hevc", is_movie=True)
_MOV = Format("mov", "8 10 12 16", "ffv1 h264 hevc prores prores4444 dnxhr", is_movie=True)
FORMATS = {
    ".exr": _EXR,
    ".sxr": _EXR,
    ".png": Format("png", "8 16"),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".dpx": Format("dpx", "8 10 12 16"),
    ".cin": Format("cineon", "10"),
    ".tga": Format("targa", "8"),
    ".bmp": Format("bmp", "8"),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".mov": _MOV,
    ".mkv": _MOV._replace(name="matroska"),
    ".mxf": Format("mxf", "8 10 12 16", "ffv1 prores prores4444 dnxhr", is_movie=True),
    ".avi": Format("avi", "8 10 12 16", "ffv1", is_movie=True),
    ".mp4": _MP4,
    ".m4v": _MP4,
}


@dataclass(frozen=True)
class Encoding:
    """`depth` and `codec` are empty unless the user gave them. `codec` may end in :QUALITY."""

    suffix: str
    depth: str = ""
    codec: str = ""

    def __post_init__(self) -> None:
        if self.suffix not in FORMATS:
            raise CleanplateError(
                f"cannot write {self.suffix or 'a file with no extension'}: "
                f"end the output's name with one of {' '.join(FORMATS)}"
            )
        depths, codecs = self.format.depths.split(), self.format.codecs.split()
        codec_name, _, quality = self.codec.partition(":")
        if self.depth and self.depth not in depths:
            raise CleanplateError(
                f"{self.suffix} cannot hold --depth {self.depth}: use {', '.join(depths)}"
            )
        if self.codec and (codec_name not in codecs or not (quality or "0").isdecimal()):
            raise CleanplateError(
                f"{self.suffix} has no codec {self.codec}: use {', '.join(codecs) or 'no --codec'}"
            )
        if self.format is _JPEG and not self.codec:
            raise CleanplateError(
                "JPEG would alter the whole image: write .png, or request it with --codec jpeg:95"
            )

    @property
    def format(self) -> Format:
        return FORMATS[self.suffix]

    @property
    def has_delivery_codec(self) -> bool:
        """Whether `codec` is JPEG or a lossy movie codec."""
        return self.codec not in ("", "ffv1") and (self.format.is_movie or self.format is _JPEG)

    @property
    def permits_loss(self) -> bool:
        """Whether the user requested a conversion, with --depth or a lossy --codec."""
        return bool(self.depth) or self.has_delivery_codec

    def select_depth(self, input_depth: str) -> str:
        """Return the requested depth, else the narrowest that holds `input_depth` losslessly."""
        order, depths = list(DEPTH_DTYPES), self.format.depths.split()
        if self.depth or input_depth in depths:
            return self.depth or input_depth
        for depth in depths:
            if order.index(depth) > order.index(input_depth) and depth != "half":
                return depth
        if self.has_delivery_codec:
            return depths[-1]
        raise self.create_loss_error(f"{input_depth}{'-bit' * input_depth.isdigit()} pixels")

    def create_loss_error(self, lost_data: str, alternatives: str = ".exr") -> CleanplateError:
        """Return the error for `lost_data` of the plate, which `alternatives` would preserve."""
        return CleanplateError(
            f"{self.suffix} cannot hold the plate's {lost_data}: write {alternatives}, "
            f"or accept the loss with --depth {self.format.depths.split()[-1]}"
        )
