"""The OpenEXR file layout: headers, offset tables and compressed chunks, as bytes."""

import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from isal import isal_zlib

from cleanplate.engine.image.arrays import Image
from cleanplate.plugin.media.base import create_damage_error

MAGIC_NUMBER = b"\x76\x2f\x31\x01"
TILED_FLAG, MULTIPART_FLAG = 0x200, 0x1000  # in the version field
DECREASING_Y = b"\x01"  # a value of the lineOrder attribute

Chunk = bytes | memoryview


@dataclass
class Part:
    """One part of a file."""

    attributes: dict[bytes, tuple[bytes, bytes]]  # name: (type, value)
    chunks: list[Chunk]  # in offset table order, without the part number

    def replace_attribute(self, name: bytes, value: bytes) -> None:
        """Set the value of attribute `name`, if the part has it."""
        if name in self.attributes:
            self.attributes[name] = self.attributes[name][0], value


def read_file(path: Path) -> tuple[int, list[Part]]:
    """Return the version field and the parts of a file, without decompressing it."""
    try:
        return _parse_file(path.read_bytes())
    except (struct.error, LookupError, ValueError):
        raise create_damage_error(path, "some of its chunks are missing") from None


def write_file(path: Path, version: int, parts: list[Part]) -> None:
    """Write the inverse of `read_file`, with new offset tables."""
    is_multipart = bool(version & MULTIPART_FLAG)
    header = bytearray(MAGIC_NUMBER + struct.pack("<i", version))
    for part in parts:
        for name, (type_name, value) in part.attributes.items():
            header += b"%s\0%s\0%s%s" % (name, type_name, struct.pack("<i", len(value)), value)
        header.append(0)
    header += bytes(is_multipart)
    position = len(header) + 8 * sum(len(part.chunks) for part in parts)
    body: list[Chunk] = []
    for part_index, part in enumerate(parts):
        prefix = struct.pack("<i", part_index) if is_multipart else b""
        offsets = np.empty(len(part.chunks), "<u8")
        order = range(len(part.chunks))
        for index in order[::-1] if part.attributes[b"lineOrder"][1] == DECREASING_Y else order:
            offsets[index] = position
            body += prefix, part.chunks[index]
            position += len(prefix) + len(part.chunks[index])
        header += offsets.tobytes()
    with path.open("wb") as file:
        file.writelines([header, *body])


def encode_zip_chunk(planes: list[Image], y: int) -> bytes:
    """Return the ZIP scanline chunk at row `y`, from (rows, width) `planes` sorted by name.

    The format deflates the differences of the even bytes followed by the odd bytes.
    """
    raw = np.hstack([np.ascontiguousarray(plane).view(np.uint8) for plane in planes]).ravel()
    byte_pairs, halves = raw.view("<u2"), np.empty((2, raw.size // 2), np.uint8)
    np.copyto(halves[0], byte_pairs, casting="unsafe")
    np.right_shift(byte_pairs, 8, out=halves[1], casting="unsafe")
    reordered, differences = halves.ravel(), np.empty_like(raw)
    differences[0] = reordered[0]
    current, previous, target = reordered[1:], reordered[:-1], differences[1:]
    np.subtract(current, previous, out=target)
    target += 128
    compressed = isal_zlib.compress(differences.data, 1)
    data = compressed if len(compressed) < raw.size else raw.tobytes()
    return struct.pack("<ii", y, len(data)) + data


def _parse_file(data: bytes) -> tuple[int, list[Part]]:
    version, position = struct.unpack_from("<i", data, 4)[0], 8
    is_multipart = bool(version & MULTIPART_FLAG)
    parts: list[Part] = []
    while not parts or (is_multipart and data[position]):
        parts.append(Part({}, []))
        while data[position]:
            name_end = data.index(0, position)
            type_end = data.index(0, name_end + 1)
            end = type_end + 5 + struct.unpack_from("<i", data, type_end + 1)[0]
            attribute = data[name_end + 1 : type_end], data[type_end + 5 : end]
            parts[-1].attributes[data[position:name_end]] = attribute
            position = end
        position += 1
    position += is_multipart
    offsets: list[int] = []
    table_end = len(data)  # the offset tables end where the first chunk begins
    while position < table_end:
        offsets.append(struct.unpack_from("<Q", data, position)[0])
        table_end, position = min(table_end, offsets[-1]), position + 8
    chunk_ends, view = dict(pairwise([*sorted(offsets), len(data)])), memoryview(data)
    for offset in offsets:
        part_index = struct.unpack_from("<i", data, offset)[0] if is_multipart else 0
        parts[part_index].chunks.append(view[offset + 4 * is_multipart : chunk_ends[offset]])
    return version, parts
