"""Write a result as an image sequence. In the plate's format, only changed pixels differ."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.errors import CleanplateError
from cleanplate.plugin.mattes import DEFAULT_CHANNEL_NAMES
from cleanplate.plugin.media import dpx, exr, png, side_data
from cleanplate.plugin.media.base import ColourTags
from cleanplate.plugin.media.clips import Plate, RenderedFrame
from cleanplate.plugin.media.encoding import DEPTH_DTYPES, Encoding
from cleanplate.plugin.media.image_io import open_image, read_channels, read_specs, write_parts
from cleanplate.plugin.media.images import ImageSequence
from cleanplate.plugin.media.layers import Layer
from cleanplate.plugin.media.pixels import (
    convert_alpha_association,
    convert_pixel_type,
    copy_changed_pixels,
)

STRAIGHT_ALPHA_FORMATS = "png", "targa", "bmp"
LOSSLESS_TIFF_CODECS = "none", "zip", "lzw", "packbits"
# Regular expressions for the attributes that describe the plate's storage, and its colour space.
STORAGE_ATTRIBUTES = (
    "compression|name|multiView|textureformat|oiio:(sub.*|BitsPerSample|UnassociatedAlpha)"
    "|openexr:.*|tiff:.*|planarconfig|dpx:(ImageDescriptor|Packing)|cineon:.*|thumbnail_.*"
)
COLOUR_ATTRIBUTES = (
    "ICCProfile.*|oiio:(ColorSpace|Gamma)|colorInteropID|chromaticities|CICP|acesImage.*"
)


class ImageWriter:
    """Writes the frames of one result. Construction fails if data would be lost unasked.

    `depth` is that of the pixels to write. `is_plate` is true for the patched plate, and false for
    a matte or another view. `check_range=False` skips a scan of a movie plate whose only possible
    outcome is an error. `notes` has messages for the user.
    """

    def __init__(
        self, plate: Plate, encoding: Encoding, depth: str, is_plate: bool, check_range: bool = True
    ) -> None:
        self._plate, self._encoding, source = plate, encoding, plate.source
        self._sequence = source if isinstance(source, ImageSequence) else None
        self.format_name = format_name = encoding.format.name
        self.notes: list[str] = []
        self._is_same_format = is_plate and source.format_name == format_name
        keeps_depth = self._is_same_format and not encoding.depth
        self._depth = depth if keeps_depth else encoding.select_depth(depth)
        self._patches_files = self._is_same_format and self._depth == depth
        keeps_association = self._patches_files or (is_plate and format_name == "tiff")
        self.has_straight_alpha = (
            source.has_straight_alpha
            if keeps_association
            else format_name in STRAIGHT_ALPHA_FORMATS
        )
        if format_name == "cineon" and not self._patches_files:
            raise CleanplateError("Cineon is written only from a Cineon plate: write .dpx")
        if self._is_same_format and not self._patches_files and source.has_other_channels:
            raise CleanplateError(
                f"--depth would drop the other layers of {source.name}: leave it out"
            )
        if is_plate:
            side_data.check_conversion(plate, encoding)
        if is_plate and not self._sequence:
            self._check_movie_plate(check_range)

    def get_required_window(self, frame: int, changed_window: Window) -> Window:
        """Return the window of the plate that `write_frame` needs: for EXR, only some rows."""
        if not (self._patches_files and self._sequence and self.format_name == "openexr"):
            return self._plate.shot.canvas
        x, y, width, _ = data_window = self._plate.get_data_window(frame)
        hole = (changed_window & data_window).translate_window(-x, -y)
        rows = exr.get_rows_to_write(self._sequence.get_layer(frame), hole, self._encoding.codec)
        return Window(x, y + rows.start, width, len(rows))

    def write_frame(self, path: Path, frame: int, result: RenderedFrame) -> None:
        """Write `result` to `path`, with the metadata of the plate's `frame`."""
        if not (self._patches_files and self._sequence and result.plate is not None):
            self._write_converted(path, frame, result)
            return
        plate_path, layer = self._plate.get_path(frame), self._sequence.get_layer(frame)
        if self.format_name != "openexr":
            self._write_patched(path, plate_path, layer, result.plate, result.image, result.window)
            return
        band = self.get_required_window(frame, result.window)
        region = band.get_slices_in(result.data_window or self._plate.shot.canvas)
        first_row = band.y - self._plate.get_data_window(frame).y
        rows = range(first_row, first_row + band.height)
        before, after = result.plate[region], result.image[region]
        exr.write_patched(path, plate_path, layer, before, after, rows, self._encoding.codec)

    def _check_movie_plate(self, check_range: bool) -> None:
        """Widen the depth to float, or raise CleanplateError, if integers would clip the plate."""
        from cleanplate.plugin.media.movie import Movie

        movie, frames, encoding = self._plate.source, self._plate.shot.frames, self._encoding
        assert isinstance(movie, Movie)
        if losses := side_data.list_sequence_losses(movie, frames):
            self.notes.append(
                f"An image sequence does not store the plate's {' or '.join(losses)}: "
                "write .mov or .mkv if that is needed"
            )
        if movie.has_cover_art:
            self.notes.append(side_data.COVER_ART_NOTE)
        can_widen = "float" in encoding.format.depths
        if self._depth.isdigit() and not encoding.permits_loss and (check_range or can_widen):
            clipped = (n for n in frames if side_data.find_out_of_range_pixels(movie, n).any())
            frame = next(clipped, None)
            if frame is not None and not can_widen:
                raise encoding.create_loss_error(
                    f"super-whites or sub-blacks, and would clip them (frame {frame})",
                    ".exr, .tif or .mov",
                )
            self._depth = self._depth if frame is None else "float"

    def _write_patched(
        self, path: Path, plate_path: Path, layer: Layer, before: Image, after: Image, hole: Window
    ) -> None:
        """Write a format other than EXR, whose data window is the canvas."""
        codec, is_opaque = self._encoding.codec, self._plate.needs_opaque_alpha(self.format_name)
        if is_opaque:
            after = self._plate.convert_alpha(after, self)
        before, after = map(layer.orientation.make_stored, (before, after))
        if is_opaque or (any(layer.orientation) and not hole.is_empty):
            hole = Window(0, 0, after.shape[1], after.shape[0])
        if hole.is_empty and not codec:
            shutil.copyfile(plate_path, path)
        elif self.format_name == "png" and layer.is_whole_part:
            png.write_png(path, after, png.read_metadata_chunks(plate_path, after))
        elif not (
            self.format_name in ("dpx", "cineon")
            and self._depth.isdigit()
            and dpx.write_patched(path, plate_path, int(self._depth), before, after, hole)
        ):
            parts = _patch_parts(plate_path, layer, before, after, codec)
            write_parts(path, self.format_name, parts)

    def _write_converted(self, path: Path, frame: int, result: RenderedFrame) -> None:
        plate, shot, is_plate = self._plate, self._plate.shot, result.plate is not None
        layer = self._sequence.get_layer(frame) if self._sequence else None
        window = shot.display
        if self.format_name == "openexr":
            window = plate.get_data_window(frame) if is_plate else shot.canvas
        image = crop_or_pad(result.image, shot.canvas, window)
        if is_plate:
            image = plate.convert_alpha(image, self)
        elif not result.channel_names:
            image = convert_alpha_association(image, False, self.has_straight_alpha)
        image = convert_pixel_type(image, np.dtype(DEPTH_DTYPES[self._depth]))
        if self.format_name == "png" and self._is_same_format and layer:
            chunks = png.read_metadata_chunks(plate.get_path(frame), image)
            png.write_png(path, layer.orientation.make_stored(image), chunks)
            return
        spec = self._create_spec(image, window, layer, result)
        has_profile = spec.getattribute("ICCProfile") is not None
        if self.format_name == "png" and not has_profile and shot.pixel_aspect == 1:
            cicp = spec.getattribute("CICP")
            png.write_png(path, image, [(b"cICP", bytes(cicp))] if cicp else [])
        else:
            write_parts(path, self.format_name, [(spec, image)])

    def _create_spec(
        self, image: Image, window: Window, layer: Layer | None, result: RenderedFrame
    ) -> oiio.ImageSpec:
        """Return the header for `image`, which covers `window`, with the plate's attributes."""
        source, shot, is_exr = self._plate.source, self._plate.shot, self.format_name == "openexr"
        plate_spec = layer.spec if layer else oiio.ImageSpec()
        names = (is_exr and result.channel_names) or tuple(DEFAULT_CHANNEL_NAMES[image.shape[2]])
        type_name = self._depth if image.dtype.kind == "f" else image.dtype.name
        spec = oiio.ImageSpec(window.width, window.height, len(names), oiio.TypeDesc(type_name))
        spec.channelnames, spec.alpha_channel = names, names.index("A") if "A" in names else -1
        if is_exr:
            spec.full_x, spec.full_y = plate_spec.full_x, plate_spec.full_y
            spec.full_width, spec.full_height = source.size
            spec.x = plate_spec.full_x + window.x - shot.display.x
            spec.y = plate_spec.full_y + window.y - shot.display.y
        spec.extra_attribs = plate_spec.extra_attribs
        spec.erase_attribute(STORAGE_ATTRIBUTES)
        if result.plate is None:
            spec.erase_attribute(COLOUR_ATTRIBUTES)
        elif self.format_name == "png" and source.colour_tags != ColourTags():
            spec.attribute("CICP", "int[4]", (*source.colour_tags, 0, 1))  # RGB, full range
        elif is_exr and not source.colour_tags.is_standard:
            spec.attribute("colorInteropID", _get_interop_id(source.colour_tags))
        if layer and any(layer.orientation):
            spec.erase_attribute("Orientation")  # `image` is upright
        spec.attribute("PixelAspectRatio", float(shot.pixel_aspect))
        spec.attribute("oiio:UnassociatedAlpha", int(self.has_straight_alpha))
        if self._depth in ("10", "12"):
            spec.attribute("oiio:BitsPerSample", int(self._depth))
        if self._encoding.format.codecs:
            spec.attribute("compression", self._encoding.codec or "zip:1")
        return spec


@cache
def _get_interop_id(tags: ColourTags) -> str:
    """Return the Color Interop Forum's name for `tags`, or "unknown"."""
    return oiio.ColorConfig().get_color_interop_id([*tags, 0, 1]) or "unknown"


def _patch_parts(
    plate_path: Path, layer: Layer, before: Image, after: Image, codec: str
) -> list[tuple[oiio.ImageSpec, Image]]:
    """Return every part of `plate_path`, with `layer` changed from `before` to `after`."""
    if layer.is_whole_part and layer.part_count == 1:
        parts = [(oiio.ImageSpec(layer.spec), after)]
    else:
        with open_image(plate_path) as file:
            parts = [
                (spec, read_channels(file, plate_path, n, range(spec.nchannels), str(spec.format)))
                for n, spec in enumerate(read_specs(file))
            ]
        image = parts[layer.part_index][1]
        copy_changed_pixels([image[..., index] for index in layer.channel_indices], before, after)
    if layer.format_name == "dpx" and any(layer.orientation):  # OpenImageIO writes a wrong tag
        parts = [(spec, layer.orientation.make_upright(image)) for spec, image in parts]
        for spec, image in parts:
            spec.height, spec.width = spec.full_height, spec.full_width = image.shape[:2]
            spec.attribute("Orientation", 1)
    for spec, _ in parts:
        compression = spec.get_string_attribute("compression", "none")
        if codec or (layer.format_name == "tiff" and compression not in LOSSLESS_TIFF_CODECS):
            spec.attribute("compression", codec or "zip")
        spec.erase_attribute(
            "textureformat|thumbnail_.*|tiff:(ColorSpace|PhotometricInterpretation)"
        )
        spec.attribute("tiff:half", 1)
    return parts
