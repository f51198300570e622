"""The rigid layers of each frame: parts that are found on anchor frames, and planes.

Nothing is computed until a frame's fill asks for it, so a shot that has no such parts pays nothing.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from cleanplate.engine.motion.rigid_parts import (
    AnchoredPart,
    RigidLayer,
    discover_parts,
    transfer_parts,
)
from cleanplate.engine.motion.view_stack import ViewStack
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.remove.hole_masks import MaskSequence
from cleanplate.engine.remove.planes import TrackedPlane
from cleanplate.engine.remove.views import ViewReader


@dataclass(frozen=True)
class AnchorParameters:
    """Lengths are in frames."""

    stride: int = 4
    max_distance: int = 8  # from a frame to the anchors whose parts it tries


PARAMETERS = AnchorParameters()
MAX_CACHED_ANCHORS = 32


@dataclass
class _Anchor:
    lock: threading.Lock = field(default_factory=threading.Lock)
    parts: list[AnchoredPart] | None = None


class RigidLayerFinder:
    """Thread-safe. No result depends on the order of the calls."""

    def __init__(
        self, reader: ViewReader, planes: Sequence[TrackedPlane], screen: MaskSequence
    ) -> None:
        self.reader, self.screen, self._planes = reader, screen, planes
        self._anchors: OrderedDict[int, _Anchor] = OrderedDict()
        self._lock = threading.Lock()

    def find_layers(self, views: ViewStack) -> list[RigidLayer]:
        """Return the layers that enter the hole of the target of `views`, from back to front."""
        space, frame = self.reader.images.space, views.frame
        anchors = [
            other
            for other in sorted((frame + views.times).tolist())
            if abs(other - frame) <= PARAMETERS.max_distance
            and (other == space.frames[-1] or not (other - space.frames[0]) % PARAMETERS.stride)
            and not space.masks.hole.get_window(other).is_empty
        ]
        layers = transfer_parts(views, [p for a in anchors for p in self._get_parts(a, views)])
        planes = [plane.create_layer(views) for plane in self._planes]
        return layers + [plane for plane in planes if plane.alpha[views.hole].any()]

    def has_plane(self, frame: int) -> bool:
        """Return whether the bounds of a plane overlap those of the hole of `frame`."""
        space = self.reader.images.space
        hole = space.convert_to_working(space.masks.hole.get_window(frame)).expand_window(1)
        outlines = (plane.map_outline(frame) for plane in self._planes)
        return any(not (compute_bounding_window(each, 0) & hole).is_empty for each in outlines)

    def _get_parts(self, frame: int, views: ViewStack) -> list[AnchoredPart]:
        """Return the parts of the anchor `frame`. `views` is reused if that is its target."""
        with self._lock:
            anchor = self._anchors.setdefault(frame, _Anchor())
            if len(self._anchors) > MAX_CACHED_ANCHORS:
                self._anchors.popitem(last=False)
        with anchor.lock:
            if anchor.parts is None:
                views = views if views.frame == frame else self.reader.build_stack(frame)
                anchor.parts = discover_parts(views)
            return anchor.parts
