"""Read an image sequence in each file's own pixel type."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError
from cleanplate.plugin import limits
from cleanplate.plugin.media import png
from cleanplate.plugin.media.base import LOSSY_RINGING, ColourTags, Source
from cleanplate.plugin.media.image_io import open_image, read_channels, read_specs
from cleanplate.plugin.media.layers import Layer, select_channels

# OpenColorIO's name for each of OpenImageIO's colour spaces that is not the default.
EXR_COLORSPACES = {name: name for name in ("lin_ap0_scene", "lin_ap1_scene", "lin_rec2020_scene")}
EXR_COLORSPACES |= {"srgb_rec709_scene": "srgb_tx"}


class ImageSequence(Source):
    """The layer `layer_name` of `files`, by frame. `name` is the path that messages show."""

    def __init__(
        self, name: Path, files: dict[int, Path], layer_name: str, is_legacy: bool = False
    ) -> None:
        self.name, self.files, self._layer_name, self.is_legacy = name, files, layer_name, is_legacy
        self._layers: dict[int, Layer] = {}
        self.first_layer = layer = self.get_layer(self.frames[0])
        spec, self.format_name, self.orientation = layer.spec, layer.format_name, layer.orientation
        self.size, self.depth, self.colorspace = layer.size, layer.depth, _get_colorspace(layer)
        self.channels = [spec.channelnames[index] for index in layer.channel_indices]
        pixel_aspect = spec.get_float_attribute("PixelAspectRatio", 1.0)
        if 0.1 < pixel_aspect < 10:  # an unset DPX field holds an arbitrary value
            self.pixel_aspect = 1 / pixel_aspect if self.orientation.transpose else pixel_aspect
        if (frame_rate := spec.get_float_attribute("FramesPerSecond", 0.0)) >= 1:
            self.frame_rate = Fraction(frame_rate).limit_denominator(1001)
        self.colour_tags = ColourTags(*(spec.getattribute("CICP") or ())[:2])
        if self.format_name == "openexr":
            self.chromaticities = spec.getattribute("chromaticities") or ()
        if spec.getattribute("ICCProfile") is not None and len(self.channels) >= 3:
            description = spec.get_string_attribute("ICCProfile:profile_description", "sRGB")
            self.has_custom_profile = "srgb" not in description.lower()
        self.colour_ringing = LOSSY_RINGING * (self.format_name in ("jpeg", "webp"))
        self.has_straight_alpha = bool(spec.get_int_attribute("oiio:UnassociatedAlpha"))
        self.has_other_channels = layer.part_count > 1 or len(self.channels) < spec.nchannels

    def get_layer(self, frame: int) -> Layer:
        """Return the header and the selected channels of the file of `frame`."""
        if frame not in self._layers:
            with open_image(self.files[frame]) as file:
                self._load_layer(frame, file)
        return self._layers[frame]

    def get_data_window(self, frame: int) -> Window:
        is_exr = self.format_name == "openexr"
        return (self.get_layer(frame) if is_exr else self.first_layer).data_window

    def has_palette(self, frame: int) -> bool:
        layer = self.get_layer(frame)
        if layer.format_name == "png":
            return png.has_palette(self.files[frame])
        return layer.spec.get_string_attribute("tiff:ColorSpace") == "palette"

    def read_rows(self, frame: int, first_row: int, row_count: int) -> tuple[int, Image]:
        is_exr = self.format_name == "openexr"
        if row_count and is_exr and not self.get_layer(frame).spec.tile_width:
            return first_row, self.read_frame(frame, range(first_row, first_row + row_count))
        return 0, self.read_frame(frame)

    def read_frame(self, frame: int, rows: range | None = None) -> Image:
        path = self.files[frame]
        with open_image(path) as file:
            layer = self._layers.get(frame) or self._load_layer(frame, file)
            channels = range(min(layer.channel_indices), max(layer.channel_indices) + 1)
            image = read_channels(file, path, layer.part_index, channels, layer.type_name, rows)
        if layer.channel_indices != list(channels):
            image = np.take(image, np.subtract(layer.channel_indices, channels.start), axis=2)
        return np.ascontiguousarray(layer.orientation.make_upright(image))

    def open_legacy(self) -> Source | None:
        if replace(self.first_layer, is_legacy=True).orientation == self.orientation:
            return None
        return ImageSequence(self.name, self.files, self._layer_name, is_legacy=True)

    def _load_layer(self, frame: int, file: oiio.ImageInput) -> Layer:
        path, specs = self.files[frame], read_specs(file)
        part_index, indices = select_channels(specs, self._layer_name, path)
        spec = specs[part_index]
        limits.check_size(spec.width, spec.height, str(path))
        layer = Layer(file.format_name(), part_index, len(specs), spec, indices, self.is_legacy)
        if self._layers and layer.size != self.size:
            raise CleanplateError(
                f"{path} is {layer.size[0]}x{layer.size[1]} and the first frame "
                f"{self.size[0]}x{self.size[1]}: export every frame at one size"
            )
        self._layers[frame] = layer
        return layer


def _get_colorspace(layer: Layer) -> str:
    """Return the OpenColorIO name that the header implies, or "" for the pixel type's default."""
    if layer.format_name in ("dpx", "cineon"):
        transfer = layer.spec.get_string_attribute("dpx:Transfer", "Logarithmic")
        return "ADX10" if transfer in ("Logarithmic", "Printing density") else ""
    if layer.format_name == "openexr":
        return EXR_COLORSPACES.get(layer.spec.get_string_attribute("oiio:ColorSpace"), "")
    is_widened = layer.type_name == "float" and not layer.stored_type_names & {"half", "float"}
    return "srgb_tx" if is_widened else ""
