"""Movie files written and read with PyAV, independently of the product's readers and writers."""

from fractions import Fraction

import av
import numpy as np
from file_helpers import convert_type

from cleanplate.plugin.media.fields import set_field_order

RATE = Fraction(24000, 1001)


MOVIES = {
    "prores": ("mov", "prores_ks", "yuv422p10le", {"profile": "hq"}, "pcm_s24le"),
    "prores 4444": ("mov", "prores_ks", "yuva444p10le", {"profile": "4444"}, "pcm_s24le"),
    "dnxhr": ("mxf", "dnxhd", "yuv422p10le", {"profile": "dnxhr_hqx"}, "pcm_s24le"),
    "h264": ("mp4", "libx264", "yuv420p", {"crf": "8", "g": "4", "bf": "2"}, "aac"),
    "h264 10-bit": ("mkv", "libx264", "yuv422p10le", {"crf": "8"}, "aac"),
    "full range": ("avi", "mjpeg", "yuvj420p", {"qmax": "2"}, None),
    "rgb": ("mov", "png", "rgb24", {}, None),
}


def write_movie(
    path,
    images,
    codec,
    pixel_format,
    options=None,
    sound=None,
    rotation=0,
    *,
    mirrored=False,
    tags=(9, 16),
    field_order="",
    timestamps=None,
    edit=None,
):
    """Write float RGB or RGBA `images`. `tags` has the H.273 primaries and transfer codes.

    `timestamps` count frames at RATE, and `edit` may change each frame before it is encoded.
    """
    with av.open(path, "w") as movie:
        movie.metadata.update(timecode="01:02:03:04", title="sh010")
        video = movie.add_stream(codec, RATE, options)
        context = video.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt = pixel_format
        if "yuv" in pixel_format:
            context.colorspace, context.color_range = 1, 2 if "yuvj" in pixel_format else 1
        context.color_primaries, context.color_trc = tags
        if rotation or mirrored:
            video.set_display_rotation(rotation, hflip=mirrored)
        audio = movie.add_stream(sound, 48000, layout="mono") if sound else None
        for index, image in enumerate(images):
            codes = np.ascontiguousarray(convert_type(image, "u1"))
            frame = av.VideoFrame.from_ndarray(codes, "rgba" if codes.shape[2] == 4 else "rgb24")
            matrix = {"dst_colorspace": 1, "dst_color_range": context.color_range or None}
            frame = frame.reformat(format=pixel_format, **matrix if "yuv" in pixel_format else {})
            frame = set_field_order(frame, field_order)
            frame.color_primaries, frame.color_trc = tags
            if timestamps:
                frame.pts, frame.time_base = timestamps[index], 1 / RATE
            if edit:
                edit(frame)
            movie.mux(video.encode(frame))
        movie.mux(video.encode(None))
        if audio:
            wave = np.sin(np.arange(2002 * len(images), dtype="f4") / 9)[None] / 2
            frame = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            movie.mux([*audio.encode(frame), *audio.encode(None)])


def decode_frames(path):
    with av.open(path) as movie:
        return list(movie.decode(video=0))


def get_planes(frame):
    dtype = "u1" if frame.format.components[0].bits == 8 else "<u2"
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in frame.planes]


def read_audio(path):
    with av.open(path) as movie:
        return [b"".join(map(bytes, movie.demux(stream))) for stream in movie.streams.audio]


def read_side_data(path):
    frames = decode_frames(path)
    with av.open(path) as movie:
        tags = {n.lower(): v for e in (movie, *movie.streams) for n, v in e.metadata.items()}
        first, rate = frames[0], movie.streams.video[0].guessed_rate
        colour = first.color_primaries, first.color_trc, first.color_range == 2
        colour += (first.colorspace,) * (not first.format.is_rgb)
        times = [round(frame.time - first.time, 3) for frame in frames]
        return rate, times, colour, first.rotation, tags.get("timecode"), tags.get("title")
