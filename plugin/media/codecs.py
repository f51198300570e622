"""Select the FFmpeg encoder, its options and its pixel format for a movie."""

from dataclasses import replace
from typing import NamedTuple

import av

from cleanplate.plugin.media.encoding import Encoding
from cleanplate.plugin.media.planar_format import PlanarFormat

V210_SAFE_CODECS = "prores", "v210"  # they never hold the 4 lowest and highest codes
# These encoders accept RGB only in a packed format, which holds the same values.
PACKED_FORMATS = {
    "ffv1": {"gbrp": "bgr0", "gbrap": "bgra"},
    "png": {"gbrp": "rgb24", "gbrap": "rgba", "gbrp16le": "rgb48be", "gbrap16le": "rgba64be"}
    | {"gray16le": "gray16be"},
}


class Encoder(NamedTuple):
    """An FFmpeg encoder, the format of the planes that it is given, and its options."""

    name: str
    planar_format: PlanarFormat
    options: dict[str, str]

    @property
    def pixel_format_name(self) -> str:
        """FFmpeg's name for `planar_format` or, if the encoder requires it, its packed form."""
        planar_name = self.planar_format.name
        return PACKED_FORMATS.get(self.name, {}).get(planar_name, planar_name)


def select_encoder(
    encoding: Encoding, input_format: PlanarFormat, size: tuple[int, int], plate_codec: str
) -> Encoder:
    """Return the encoder for `encoding.codec`, or a lossless one if that is empty.

    `size` is the stored width and height, of one field if the movie is interlaced. `plate_codec`
    is FFmpeg's name for the codec that the samples come from, or empty.
    """
    name, _, quality = encoding.codec.partition(":")
    if name in ("", "ffv1"):
        container = "matroska" if name else encoding.format.name
        return _select_lossless_encoder(container, input_format, size, plate_codec)
    is_yuv, has_alpha = input_format.family == "yuv", input_format.has_alpha
    if name in ("prores", "prores4444"):
        is_444 = name == "prores4444" or has_alpha
        planar = input_format.derive_yuv("444" if is_444 else "422", 10)
        planar = replace(planar, has_alpha=has_alpha, is_full_range=False)
        return Encoder("prores_ks", planar, {"profile": "4444" if is_444 else "hq"})
    if name == "dnxhr":
        is_444 = input_format.subsampling == "444" and input_format.family != "gray"
        planar = replace(
            input_format.derive_yuv("444" if is_444 else "422", 10), is_full_range=False
        )
        return Encoder("dnxhd", planar, {"profile": "dnxhr_444" if is_444 else "dnxhr_hqx"})
    subsampling = input_format.subsampling if is_yuv else "420"
    if size[0] % 2 or size[1] % 2:
        subsampling = "444"
    is_deep = input_format.bit_depth > 8 and (is_yuv or bool(encoding.depth))
    planar = input_format.derive_yuv(
        subsampling if subsampling in ("444", "422") else "420", 10 if is_deep else 8
    )
    if name == "h264":
        return Encoder("libx264", planar, {"crf": quality or "16"})
    return Encoder("libx265", planar, {"crf": quality or "16", "x265-params": "log-level=0"})


def _select_lossless_encoder(
    container: str, planar: PlanarFormat, size: tuple[int, int], plate_codec: str
) -> Encoder:
    """Return the most widely supported encoder for `container` that preserves every sample."""
    step_x, step_y = planar.get_step(1)
    is_aligned = size[0] % step_x == size[1] % step_y == 0 and min(size) >= 16
    is_v210 = is_aligned and planar.name == "yuv422p10le" and plate_codec in V210_SAFE_CODECS
    if container == "mov" and is_v210:
        return Encoder("v210", planar, {})
    is_h264 = is_aligned and planar.family == "yuv" and _supports_format("libx264", planar)
    if is_h264 and container in ("mov", "mp4", "avi"):  # AVI has no colour tags, but H.264 has
        return Encoder("libx264", planar, {"qp": "0", "preset": "veryfast"})
    if container != "mov":  # QuickTime does not accept FFV1
        return Encoder("ffv1", planar, {"level": "3", "g": "1"} if min(size) >= 32 else {})
    if planar.is_exact:
        return Encoder("png", planar, {"compression_level": "1"})
    if is_aligned and not planar.has_alpha and _supports_format("libx265", planar):
        options = {"x265-params": "lossless=1:log-level=0", "preset": "ultrafast"}
        return Encoder("libx265", planar, options)
    is_supported = not planar.is_full_range and _supports_format("jpeg2000", planar)
    if planar.family == "yuv" and not is_supported:  # JPEG 2000 has no tag for full range
        planar = replace(planar, bit_depth=16, is_full_range=False)
    return Encoder("jpeg2000", planar, {"pred": "dwt53"})


def _supports_format(encoder_name: str, planar: PlanarFormat) -> bool:
    formats = av.Codec(encoder_name, "w").video_formats or ()
    return any(video_format.name == planar.name for video_format in formats)
