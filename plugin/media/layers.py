"""Select the channels of an image file that form one image."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import OpenImageIO as oiio

from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError
from cleanplate.plugin.mattes import normalize_channel_name
from cleanplate.plugin.media.orientation import UPRIGHT, Orientation

ENGINE_TYPE_NAMES = {"uint8", "uint16", "half", "float"}


@dataclass(frozen=True)
class Layer:
    """The channels of one file that are read, and later patched."""

    format_name: str
    part_index: int
    part_count: int
    spec: oiio.ImageSpec
    channel_indices: list[int]
    is_legacy: bool = False  # see Source.is_legacy

    @property
    def stored_type_names(self) -> set[str]:
        return {str(self.spec.channelformat(index)) for index in self.channel_indices}

    @property
    def type_name(self) -> str:
        """OpenImageIO's name for the pixel type that the engine receives."""
        names = self.stored_type_names
        return names.pop() if len(names) == 1 and names < ENGINE_TYPE_NAMES else "float"

    @property
    def is_whole_part(self) -> bool:
        """Whether the engine receives every channel of the part, bit for bit."""
        has_every_channel = self.channel_indices == list(range(self.spec.nchannels))
        return has_every_channel and self.stored_type_names == {self.type_name}

    @property
    def orientation(self) -> Orientation:
        """The orientation tag. In OpenEXR it is a custom attribute, which readers ignore."""
        tagged = Orientation.from_exif(self.spec.get_int_attribute("Orientation"))
        if self.is_legacy and (tagged.transpose or self.format_name not in ("dpx", "tiff")):
            return UPRIGHT
        return UPRIGHT if self.format_name == "openexr" else tagged

    @property
    def depth(self) -> str:
        """A key of encoding.DEPTH_DTYPES."""
        bit_depth = str(self.spec.get_int_attribute("oiio:BitsPerSample"))
        if self.type_name == "uint16" and bit_depth in ("10", "12"):
            return bit_depth
        return {"uint8": "8", "uint16": "16"}.get(self.type_name, self.type_name)

    @property
    def size(self) -> tuple[int, int]:
        """The upright display window's width and height."""
        if self.format_name == "openexr":
            return self.spec.full_width, self.spec.full_height
        return self.orientation.transform_size((self.spec.width, self.spec.height))

    @property
    def data_window(self) -> Window:
        spec = self.spec
        if self.format_name == "openexr":
            return Window(spec.x - spec.full_x, spec.y - spec.full_y, spec.width, spec.height)
        return Window(0, 0, *self.size)


class _Candidate(NamedTuple):
    names: set[str]  # any of these selects it
    part_index: int
    channel_indices: list[int]


def select_channels(specs: list[oiio.ImageSpec], name: str, path: Path) -> tuple[int, list[int]]:
    """Return the part index and channel indices of the layer, part, view or channel `name`.

    `specs` has the header of each part of `path`. An empty `name` selects the first colour image.
    """
    candidates = []
    for part_index, spec in enumerate(specs):
        groups: dict[str, list[int]] = {}
        for index, channel in enumerate(spec.channelnames):
            groups.setdefault(channel.rpartition(".")[0], []).append(index)
        aliases = {spec.get_string_attribute("name"), spec.get_string_attribute("view")}
        aliases |= set(np.atleast_1d(spec.getattribute("multiView") or ())[:1].tolist())
        for prefix, indices in groups.items():
            names = {prefix} if prefix and len(groups) > 1 else {prefix, *aliases}
            candidates.append(_Candidate(names - {""}, part_index, _order_channels(spec, indices)))
    if name:
        candidates += [
            _Candidate({channel}, part_index, [index])
            for part_index, spec in enumerate(specs)
            for index, channel in enumerate(spec.channelnames)
        ]
    if not (matches := [option for option in candidates if not name or name in option.names]):
        known = dict.fromkeys(alias for option in candidates for alias in sorted(option.names))
        raise CleanplateError(
            f"{path} has no layer or channel named {name}: use {', '.join(known):.200}"
        )
    best = max(matches, key=lambda match: _rank_layer(specs[match.part_index], match))
    if specs[best.part_index].deep:
        raise CleanplateError(f"{path} holds deep data: flatten it first, as DeepToImage does")
    return best.part_index, best.channel_indices


def _order_channels(spec: oiio.ImageSpec, indices: list[int]) -> list[int]:
    """Return the colour and then the alpha among `indices`, without data channels such as Z."""
    by_name = {normalize_channel_name(spec.channelnames[index]): index for index in indices}
    for colour in "rgb", "y", "i":
        if set(colour) <= by_name.keys():
            return [by_name[name] for name in colour + "a" if name in by_name]
    return [by_name["a"]] if "a" in by_name else indices[:4]


def _rank_layer(spec: oiio.ImageSpec, candidate: _Candidate) -> tuple[bool, bool, bool]:
    """Return a sort key that prefers flat data, then the main layer, then RGB."""
    first_channel = spec.channelnames[candidate.channel_indices[0]]
    name = normalize_channel_name(first_channel)
    return not spec.deep, name in ("r", "y", "i", "a") and "." not in first_channel, name == "r"
