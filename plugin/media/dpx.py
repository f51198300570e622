"""Patch the samples of a DPX or Cineon file, and copy its header byte for byte."""

from pathlib import Path

import numpy as np

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window

BIG_ENDIAN_MAGIC_NUMBERS = b"SDPX", b"\x80\x2a\x5f\xd7"


def write_patched(
    path: Path, plate_path: Path, bit_depth: int, before: Image, after: Image, hole: Window
) -> bool:
    """Write `plate_path` to `path`, with the `hole` window changed from `before` to `after`.

    Both images are in stored orientation. Return False, and write nothing, if the file's sample
    packing is not supported.
    """
    data = bytearray(plate_path.read_bytes())
    byte_order = ">" if data[:4] in BIG_ENDIAN_MAGIC_NUMBERS else "<"
    offset = int(np.frombuffer(data, f"{byte_order}u4", 1, 4)[0])
    padding_bits = 8 * before.itemsize - bit_depth  # the reader replicates the top bits into these
    expected = _pack_words(before >> padding_bits, bit_depth)
    if len(data) < offset + expected.nbytes:
        return False
    stored = np.ndarray(expected.shape, f"{byte_order}u{expected.itemsize}", data, offset)
    if not np.array_equal(stored, expected):  # verifies packing, row padding and orientation
        return False
    white = np.iinfo(after.dtype).max
    codes = (after[hole.slices].astype(np.uint64) * (2**bit_depth - 1) + white // 2) // white
    stored[hole.slices] = _pack_words(codes.astype(after.dtype), bit_depth)
    path.write_bytes(data)
    return True


def _pack_words(codes: Image, bit_depth: int) -> Image:
    """Return `codes` left-aligned in words: three of 10 bits in each, or one of 8, 12 or 16."""
    if bit_depth == 10 and codes.shape[2] == 3:
        red, green, blue = (codes[..., channel].astype(np.uint32) for channel in range(3))
        return np.asarray(red << 22 | green << 12 | blue << 2)
    return np.asarray(codes << (8 * codes.itemsize - bit_depth))
