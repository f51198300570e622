"""Copy the host's images to and from numpy arrays, in bands of rows through shared memory."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.pixels import convert_channel_count, convert_pixel_type
from cleanplate.plugin.ofx.connection import Call, Reply
from cleanplate.plugin.ofx.protocol import Opcode, Status
from cleanplate.plugin.session.host import HostImage, SolveStoppedError

DTYPES = {"Byte": "u1", "Short": "u2", "Half": "f2", "Float": "f4"}
CHANNEL_COUNTS = {"RGBA": 4, "RGB": 3, "Alpha": 1}
BAND_BYTES = 8 << 20  # large for few round trips, yet still in the CPU cache when it is hashed


class _ImageFormat(NamedTuple):
    data_window: Window
    dtype: np.dtype[Any]
    channel_count: int


def convert_to_window(left: float, bottom: float, right: float, top: float) -> Window:
    """Return OpenFX pixel bounds (y upwards) as a window (y downwards)."""
    return Window(int(left), -int(top), int(right - left), int(top - bottom))


def convert_to_bounds(window: Window) -> tuple[int, int, int, int]:
    """Return `window` as OpenFX pixel bounds: left, bottom, right and top."""
    return window.x, -window.y - window.height, window.x + window.width, -window.y


def read_image(
    call: Call,
    clip: str,
    host_time: float,
    window: Window,
    region: Sequence[float],
    check_id: float,
    channel_count: int | None,
) -> HostImage | None:
    """Return `window` (canonically, `region`) of a clip, or None if the host gives no image.

    `check_id` and `channel_count` are those of `Host.fetch_image`.
    """
    with call.lock_connection() as memory:
        start_time = time.monotonic()
        reply = call.send_request(Opcode.FETCH_IMAGE, host_time, check_id, 1, *region, payload=clip)
        fetch_seconds = time.monotonic() - start_time
        if reply.status == Status.STOPPED:
            raise SolveStoppedError(
                f"the solve of the node that feeds {clip} was stopped: press its Analyse"
            )
        if reply.status == Status.UPSTREAM_FAILED:
            raise CleanplateError(
                f"the Cleanplate node that feeds {clip} failed at time {host_time:.10g}: "
                "see its message"
            )
        if reply.status:
            return None
        image_format = _parse_format(reply, clip)
        window &= image_format.data_window
        hasher = xxhash.xxh3_128(repr((window, image_format[1:])).encode())
        if channel_count is None:
            channel_count = image_format.channel_count
        pixels = None
        if channel_count and not window.is_empty:
            pixels = np.empty((*window.shape, channel_count), image_format.dtype)
        for band, rows in _iterate_bands(window, image_format, memory):
            _copy_band(call, Opcode.READ_ROWS, band, image_format)
            hasher.update(rows.reshape(-1).view(np.uint8).data)
            if pixels is not None:
                pixels[band.get_slices_in(window)] = convert_channel_count(rows, channel_count)
    return HostImage(window, pixels, hasher.hexdigest(), False, fetch_seconds)


def write_image(
    call: Call, host_time: float, image: Image, data_window: Window, window: Window
) -> None:
    """Write `window` of the Output clip from an RGBA `image`, with zero outside `data_window`."""
    with call.lock_connection() as memory:
        reply = call.send_request(Opcode.FETCH_IMAGE, host_time, payload="Output")
        if reply.status:
            raise CleanplateError("the host gave no output image: free some memory")
        image_format = _parse_format(reply, "Output")
        channels = (
            slice(3, 4) if image_format.channel_count == 1 else slice(image_format.channel_count)
        )
        for band, rows in _iterate_bands(window & image_format.data_window, image_format, memory):
            band_pixels = crop_or_pad(image, data_window, band)[..., channels]
            rows[:] = convert_pixel_type(band_pixels, image_format.dtype)
            _copy_band(call, Opcode.WRITE_ROWS, band, image_format)


def _parse_format(reply: Reply, clip: str) -> _ImageFormat:
    depth, _, components = reply.text.removeprefix("OfxBitDepth").partition("OfxImageComponent")
    if depth not in DTYPES or components not in CHANNEL_COUNTS:
        raise CleanplateError(f"{clip} has {depth} {components} pixels: shuffle them into RGBA")
    data_window = convert_to_window(*reply.numbers[:4])
    return _ImageFormat(data_window, np.dtype(DTYPES[depth]), CHANNEL_COUNTS[components])


def _iterate_bands(
    window: Window, image_format: _ImageFormat, memory: memoryview
) -> Iterator[tuple[Window, Image]]:
    """Yield each band of `window`, and an array of its shape that is a view of `memory`."""
    if window.is_empty:
        return
    _, dtype, channel_count = image_format
    row_count = max(1, BAND_BYTES // (window.width * channel_count * dtype.itemsize))
    for y in range(window.y, window.y + window.height, row_count):
        band = Window(window.x, y, window.width, row_count) & window
        yield band, np.ndarray((*band.shape, channel_count), dtype, memory)


def _copy_band(call: Call, opcode: Opcode, band: Window, image_format: _ImageFormat) -> None:
    pixel_bytes = image_format.channel_count * image_format.dtype.itemsize
    if call.send_request(opcode, *convert_to_bounds(band), pixel_bytes).status:
        raise CleanplateError("the host's image has inconsistent bounds or row bytes: render again")
