"""Calls to OpenImageIO, with its failures raised as exceptions."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from cleanplate.engine.image.arrays import Image
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media import png
from cleanplate.plugin.media.base import create_damage_error

DPX_FILE_NAME_OFFSET_BYTES, DPX_FILE_NAME_SIZE_BYTES = 36, 100

# Frames are processed in parallel, each on one thread, so that the thread limit holds.
oiio.attribute("threads", 1)
oiio.attribute("exr_threads", -1)
oiio.attribute("imageinput:strict", 1)  # a truncated JPEG is otherwise padded with grey


@contextmanager
def open_image(path: Path) -> Iterator[oiio.ImageInput]:
    """Open `path` for reading, with alpha left as it is stored."""
    if path.suffix.lower() == ".png" and png.is_damaged(path):
        raise create_damage_error(path, "a chunk is truncated or fails its checksum")
    hints = oiio.ImageSpec()
    hints.attribute("oiio:UnassociatedAlpha", 1)  # premultiplying would lose bits
    try:
        file = oiio.ImageInput.open(_encode_path(path), hints)
        if file is None:
            raise _create_read_error(path, oiio.geterror())
        with closing(file):
            yield file
    except UnicodeDecodeError:
        raise create_damage_error(path, "its header is not text") from None


def read_specs(file: oiio.ImageInput) -> list[oiio.ImageSpec]:
    """Return the header of each part of `file`."""
    specs = [oiio.ImageSpec(file.spec(0, 0))]
    while file.supports("multiimage") and file.seek_subimage(len(specs), 0):
        specs.append(oiio.ImageSpec(file.spec()))
    file.geterror()  # clears the error from seeking past the last part
    return specs


def read_channels(
    file: oiio.ImageInput,
    path: Path,
    part_index: int,
    channels: range,
    type_name: str,
    rows: range | None = None,
) -> Image:
    """Return (rows, width, channels) of a part as `type_name`. A tiled part needs all its rows."""
    spec = file.spec(part_index, 0)
    request = channels.start, channels.stop, oiio.TypeDesc(type_name)
    if rows is None or len(rows) == spec.height:
        image = file.read_image(part_index, 0, *request)
    else:
        top, bottom = spec.y + rows.start, spec.y + rows.stop
        image = file.read_scanlines(part_index, 0, top, bottom, 0, *request)
    if image is None or file.has_error:
        raise _create_read_error(path, file.geterror())
    return np.asarray(image).reshape(-1, spec.width, len(channels))


def write_parts(path: Path, format_name: str, parts: list[tuple[oiio.ImageSpec, Image]]) -> None:
    """Write a file of (header, image) `parts`. The same arguments give the same bytes."""
    file = oiio.ImageOutput.create(format_name)
    if file is None:
        raise CleanplateError(f"cannot write this kind of {format_name} file: write .dpx or .exr")
    for spec, _ in parts:  # DateTime defaults to the current time
        spec.attribute("DateTime", spec.get_string_attribute("DateTime"))
    if len(parts) > 1:
        succeeded = file.open(_encode_path(path), tuple(spec for spec, _ in parts))
    else:
        succeeded = file.open(_encode_path(path), parts[0][0])
    for index, (spec, image) in enumerate(parts):
        if index:
            succeeded = succeeded and file.open(_encode_path(path), spec, "AppendSubimage")
        succeeded = succeeded and file.write_image(np.ascontiguousarray(image))
    succeeded = file.close() and succeeded
    # The TIFF writer reports an error for an empty Exif directory.
    errors = [line for line in file.geterror().splitlines() if "of the Exif data" not in line]
    if errors or not succeeded:
        raise OSError(errors[0] if errors else "the writer failed")
    if format_name == "dpx":  # its header records `path`, which is a temporary name
        with path.open("r+b") as output:
            output.seek(DPX_FILE_NAME_OFFSET_BYTES)
            output.write(bytes(DPX_FILE_NAME_SIZE_BYTES))


def _create_read_error(path: Path, reason: str) -> CleanplateError:
    if "Subsampled channels" in reason:
        return CleanplateError(
            f"{path} has subsampled chroma (a luminance/chroma EXR): export it as RGB"
        )
    return create_damage_error(path, reason.strip().partition("\n")[0][:160])


def _encode_path(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeError:
        raise CleanplateError(f"the name {path} is not UTF-8, as images need: rename it") from None
