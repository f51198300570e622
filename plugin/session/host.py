"""The interface that a host adapter implements.

Windows here are in pixels from the host's origin, with y increasing downwards, and at the render
scale unless they are described as full-size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError

Scale = tuple[float, float]  # x and y: rendered pixels per full-size pixel
FULL_SCALE: Scale = 1, 1


@dataclass(frozen=True)
class InputFormat:
    """Everything about a node's inputs that a solve depends on, except their pixels."""

    frames: range  # of Source
    display_window: Window  # full-size
    pixel_aspect: float
    colorspace: str  # a name that DisplayTransform resolves, or ""
    is_opaque: bool  # the host declares that Source's alpha is not transparency
    channel_counts: Mapping[str, int]  # 1, 3 or 4, for each clip that is reported as connected


@dataclass(frozen=True)
class RenderRequest:
    window: Window  # the part of the output to write
    is_interactive: bool = False  # for a viewer, not a final render
    is_thumbnail: bool = False
    is_draft: bool = False  # during a drag, and the host renders again when that ends
    may_be_viewer: bool = False  # the host does not tell its viewer's renders from final ones
    has_overlay: bool = False  # the host has a user interface


class SolveStoppedError(CleanplateError):
    """A solve is needed, by this node or one upstream, and the artist has stopped it."""


class HostImage(NamedTuple):
    """Part of one frame of an input clip."""

    data_window: Window  # empty if the clip has no data in the requested window
    pixels: Image | None  # (height, width, channels); None without data, or for a hash-only fetch
    content_hash: str
    is_missing: bool = False  # the clip reports data there, but the host returned no image
    fetch_seconds: float = 0  # the time that the host took to produce the image


class Host(Protocol):
    """One node in a host, for the duration of one action. Methods may be called from any thread."""

    node_name: str  # "segment" or "remove"
    edit_count: int  # changes when the host signals that an input may have changed
    downstream_check_id: float  # the check of the node that requested this render, or 0

    @property
    def frame(self) -> int:
        """The action's frame, which may be outside the plate's range."""

    @property
    def scale(self) -> Scale: ...

    @property
    def input_format(self) -> InputFormat:
        """Raises CleanplateError if Source is not connected, or has only the current frame."""

    @property
    def has_reliable_connections(self) -> bool:
        """False if an unconnected clip may be reported as connected."""

    def get_control(self, name: str) -> Any:
        """Return a control's unvalidated value (a choice as its name), or None if it is absent."""

    def get_plate_window(self, frame: int) -> Window:
        """Return the full-size data window of Source at `frame`."""

    def fetch_image(
        self, clip: str, frame: int, window: Window, check_id: float, channel_count: int | None
    ) -> HostImage:
        """Return the part of an input that is within `window`.

        `check_id` becomes the `downstream_check_id` of Cleanplate nodes that render for the fetch.
        `channel_count` is 3 or 4 to convert, None for the clip's own, or 0 for only the hash.
        """

    def write_output(self, image: Image, data_window: Window, window: Window) -> None:
        """Write `window` of the output from an RGBA `image`, with zero outside `data_window`."""

    def report_progress(self, fraction: float) -> None: ...

    def report_warning(self, text: str) -> None: ...

    def is_cancelled(self) -> bool: ...
