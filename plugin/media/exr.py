"""Patch an OpenEXR file chunk by chunk.

Headers, other parts and unchanged rows are copied as bytes. That preserves every attribute and
channel, and only the rows that intersect the hole are compressed again.
"""

import struct
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media import exr_chunks
from cleanplate.plugin.media.exr_chunks import Chunk, Part
from cleanplate.plugin.media.image_io import open_image, read_channels, write_parts
from cleanplate.plugin.media.layers import Layer
from cleanplate.plugin.media.pixels import copy_changed_pixels

ZIP_ATTRIBUTE_VALUES = {"zips": b"\x02", "zip": b"\x03"}
LOSSLESS_CHUNK_ROWS = {"none": 1, "rle": 1, "zips": 1, "zip": 16, "piz": 32}
LOSSLESS_CHUNK_ROWS |= {"htj2k32": 32, "htj2k256": 256}


def get_rows_to_write(layer: Layer, hole: Window, codec: str) -> range:
    """Return the rows of the data window to encode again if `hole`, relative to it, changes."""
    if codec or layer.spec.tile_width or not _can_keep_storage(layer):
        return range(layer.spec.height)
    step = LOSSLESS_CHUNK_ROWS[layer.spec.get_string_attribute("compression")]
    end = -(-(hole.y + hole.height) // step) * step
    return range(0) if hole.is_empty else range(hole.y // step * step, min(end, layer.spec.height))


def write_patched(
    path: Path, plate_path: Path, layer: Layer, before: Image, after: Image, rows: range, codec: str
) -> None:
    """Write `plate_path` to `path`, with `layer` changed from `before` to `after`.

    Both images cover `rows`, from `get_rows_to_write`. An empty `codec` means lossless.
    """
    version, parts = exr_chunks.read_file(plate_path)
    part, spec = parts[layer.part_index], layer.spec
    keeps_storage = _can_keep_storage(layer) and not codec
    compression = spec.get_string_attribute("compression") if keeps_storage else codec or "zip"
    if _has_integer_channels(layer) and codec not in ("", "zip"):
        raise CleanplateError(f"{plate_path} has integer channels: use --codec zip, or no --codec")
    if rows:
        planes = _patch_planes(plate_path, layer, before, after, rows)
        is_tiled = keeps_storage and bool(spec.tile_width)
        encoded = _encode_part(path, planes, spec, rows, compression, is_tiled)
        if keeps_storage and not is_tiled:
            first_chunk = rows.start // LOSSLESS_CHUNK_ROWS[compression]
            part.chunks[first_chunk : first_chunk + len(encoded.chunks)] = encoded.chunks
        else:
            part.chunks = encoded.chunks
            # B44 and DWA decode with the channel list's pLinear flags, so it must be the encoder's.
            for name in {b"compression", b"channels"} & encoded.attributes.keys():
                part.replace_attribute(name, encoded.attributes[name][1])
            part.replace_attribute(b"chunkCount", struct.pack("<i", len(part.chunks)))
            part.replace_attribute(b"lineOrder", b"\x00")
        if not keeps_storage:
            part.attributes.pop(b"tiles", None)
            part.replace_attribute(b"type", b"scanlineimage")
            version &= ~exr_chunks.TILED_FLAG
        for any_part in parts:  # the thumbnail would still show the object
            any_part.attributes.pop(b"preview", None)
    exr_chunks.write_file(path, version, parts)


def _can_keep_storage(layer: Layer) -> bool:
    """Return whether the part can be encoded again with its compression and tiles, losslessly."""
    spec, compression = layer.spec, layer.spec.get_string_attribute("compression")
    if _has_integer_channels(layer):  # OpenImageIO writes mixed types through float, which rounds
        return compression in ZIP_ATTRIBUTE_VALUES and not spec.tile_width
    has_mip_levels = spec.tile_width and spec.getattribute("textureformat")
    return compression in LOSSLESS_CHUNK_ROWS and not has_mip_levels


def _has_integer_channels(layer: Layer) -> bool:
    return any(layer.spec.channelformat(n) == oiio.UINT for n in range(layer.spec.nchannels))


def _patch_planes(
    plate_path: Path, layer: Layer, before: Image, after: Image, rows: range
) -> dict[str, Image]:
    """Return `rows` of every channel of the part by name, patched, each in its stored type."""
    spec, channels = layer.spec, range(layer.spec.nchannels)
    if layer.is_whole_part:
        return {name: after[..., index] for index, name in enumerate(spec.channelnames)}
    type_names = [str(spec.channelformat(index)) for index in channels]
    with open_image(plate_path) as file:
        images = {
            type_name: read_channels(file, plate_path, layer.part_index, channels, type_name, rows)
            for type_name in set(type_names)
        }
    planes = [images[type_name][..., index] for index, type_name in enumerate(type_names)]
    copy_changed_pixels([planes[index] for index in layer.channel_indices], before, after)
    return dict(zip(spec.channelnames, planes, strict=True))


def _encode_part(
    temporary_path: Path,
    planes: dict[str, Image],
    plate_spec: oiio.ImageSpec,
    rows: range,
    compression: str,
    is_tiled: bool,
) -> Part:
    """Return `planes` as compressed chunks. `temporary_path` may be overwritten."""
    top = plate_spec.y + rows.start
    if compression in ZIP_ATTRIBUTE_VALUES and not is_tiled:
        step = LOSSLESS_CHUNK_ROWS[compression]
        sorted_planes = [planes[name] for name in sorted(planes, key=str.encode)]
        chunks: list[Chunk] = [
            exr_chunks.encode_zip_chunk([plane[y : y + step] for plane in sorted_planes], top + y)
            for y in range(0, len(rows), step)
        ]
        return Part({b"compression": (b"compression", ZIP_ATTRIBUTE_VALUES[compression])}, chunks)
    spec = oiio.ImageSpec(plate_spec)
    spec.extra_attribs.clear()
    spec.attribute("compression", compression)
    spec.y, spec.height = top, len(rows)
    if not is_tiled:
        spec.tile_width = spec.tile_height = 0
    write_parts(temporary_path, "openexr", [(spec, np.dstack(list(planes.values())))])
    return exr_chunks.read_file(temporary_path)[1][0]
