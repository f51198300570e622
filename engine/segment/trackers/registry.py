"""The tracker protocol, and the tracker class for each value of the `model` control."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Protocol

from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.prompts import Prompts
from cleanplate.engine.segment.trackers.object_track import ObjectTrack

# Classes are imported on use, because deeplab loads the onnx package.
TRACKER_CLASSES = {
    "sam2": "cleanplate.engine.segment.trackers.sam2:Sam2Tracker",
    "deeplab": "cleanplate.engine.segment.trackers.deeplab.tracker:DeepLabTracker",
}


class Tracker(Protocol):
    """Propagates keyframes to all frames.

    Later steps are keyed by the content of the detections, so a tracker keys only its own cache.
    """

    def list_objects(self, prompts: Prompts) -> list[str]:
        """Return the names of the objects that will be tracked, prompted or not."""

    def track_objects(
        self, inputs: SegmentInputs, tracks: Sequence[Sequence[ObjectTrack]]
    ) -> dict[str, DetectionStore]:
        """Return detections by object name. `tracks` is indexed by subshot, then by object."""


def create_tracker(name: str, model_path: str) -> Tracker:
    """Return the tracker `name`. `model_path` is the `trained` control's value or empty."""
    tracker: Tracker = resolve_name(TRACKER_CLASSES[name])(model_path)
    return tracker
