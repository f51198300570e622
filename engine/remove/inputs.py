"""The inputs and settings of a removal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cleanplate.engine.image.shot import Clip


class Plane(NamedTuple):
    """The outline of a flat surface on one frame, in canvas pixels."""

    frame: int
    points: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class RemoveInputs:
    """The clips and outlines that Remove reads besides the plate."""

    matte: Clip  # the pixels to remove
    keep: Clip | None = None  # pixels that stay unchanged, even under the matte
    avoid: Clip | None = None  # pixels that are never sampled
    shade: Clip | None = None  # soft shadows, which are relit instead of replaced
    clean: Mapping[int, Clip] = field(default_factory=dict)  # clean plates, by frame
    planes: tuple[Plane, ...] = ()  # from back to front

    @property
    def matte_clips(self) -> dict[str, Clip]:
        """The mattes that are present, by the names under which a solve stores their hashes."""
        clips = {"matte": self.matte, "keep": self.keep, "avoid": self.avoid, "shade": self.shade}
        return {name: clip for name, clip in clips.items() if clip is not None}


@dataclass(frozen=True)
class RemoveSettings:
    """The controls that a solve depends on, by their names in plugin.json and in solve.json."""

    method: str
    neighbours: int
    flow: str
    quality: str
    grow: float
    feather: float
    shadow: float
    sources: tuple[int, ...] | None
    cuts: tuple[int, ...] | None
    effects: str = "off"  # as in a solve that was saved without this key
    inpaint: str = "auto"  # likewise
