"""Read PNG chunks, and write PNG files with ISA-L and the metadata chunks of another file."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channel count
PALETTE_COLOUR_TYPE = 3
SUB_FILTER = 1
PIXEL_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT", b"iDOT", b"tRNS"}
LAYOUT_CHUNKS = {b"PLTE", b"bKGD", b"sBIT", b"hIST"}  # valid for one depth and colour type only

Chunk = tuple[bytes, bytes]  # type and data


def has_palette(path: Path) -> bool:
    """Return whether the file stores palette indices."""
    return _read_layout(path)[1] == PALETTE_COLOUR_TYPE


def is_damaged(path: Path) -> bool:
    """Return whether a chunk is truncated or corrupt, which libpng would report on stderr."""
    data, offset = memoryview(path.read_bytes()), len(SIGNATURE)
    if data[:offset] != SIGNATURE:
        return False  # it may be another format under this suffix
    while offset + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        checksum = isal_zlib.crc32(data[offset + 4 : offset + 8 + length]).to_bytes(4)
        offset += length + 12
        if not kind.isalpha() or (kind.isupper() and data[offset - 4 : offset] != checksum):
            return True
        if kind == b"IEND":
            return False
    return True


def read_palette(path: Path) -> NDArray[np.uint8]:
    """Return the palette as (entries, 3) RGB."""
    return np.frombuffer(dict(_read_chunks(path, PIXEL_CHUNKS))[b"PLTE"], np.uint8).reshape(-1, 3)


def read_metadata_chunks(path: Path, image: Image) -> list[Chunk]:
    """Return the chunks of `path` that remain valid when `image` replaces its pixels."""
    is_same_layout = _read_layout(path) == _get_layout(image)
    return list(_read_chunks(path, PIXEL_CHUNKS | (set() if is_same_layout else LAYOUT_CHUNKS)))


def write_png(path: Path, image: Image, metadata_chunks: Iterable[Chunk] = ()) -> None:
    """Write `image`, (height, width, 1 to 4) of uint8 or uint16, with straight alpha."""
    height, width, channel_count = image.shape
    rows = np.ascontiguousarray(image, image.dtype.newbyteorder(">")).view(np.uint8)
    rows, pixel_bytes = rows.reshape(height, -1), channel_count * image.itemsize
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = SUB_FILTER
    filtered[:, 1 : 1 + pixel_bytes] = rows[:, :pixel_bytes]
    np.subtract(rows[:, pixel_bytes:], rows[:, :-pixel_bytes], out=filtered[:, 1 + pixel_bytes :])
    chunks = [
        (b"IHDR", struct.pack(">II", width, height) + _get_layout(image) + bytes(3)),
        *metadata_chunks,
        (b"IDAT", isal_zlib.compress(filtered.data, 1)),  # several times faster than zlib
        (b"IEND", b""),
    ]
    with path.open("wb") as file:
        file.write(SIGNATURE)
        for kind, data in chunks:
            checksum = isal_zlib.crc32(data, zlib.crc32(kind))
            file.writelines([struct.pack(">I", len(data)), kind, data, struct.pack(">I", checksum)])


def _get_layout(image: Image) -> bytes:
    """Return the bit depth and the colour type, as IHDR stores them."""
    return bytes([8 * image.itemsize, COLOUR_TYPES[image.shape[2]]])


def _read_layout(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(26)[24:]


def _read_chunks(path: Path, skipped_kinds: set[bytes]) -> Iterator[Chunk]:
    with path.open("rb") as file:
        file.seek(len(SIGNATURE))
        while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
            length, kind = struct.unpack(">I4s", header)
            end = file.tell() + length + 4
            if kind not in skipped_kinds:
                yield kind, file.read(length)
            file.seek(end)
