"""The default tracker: SAM 2 passes from every keyframe, then conflict resolution."""

from collections.abc import Sequence

from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.prompts import Prompts
from cleanplate.engine.segment.trackers.conflicts import resolve_conflicts
from cleanplate.engine.segment.trackers.object_track import ObjectTrack
from cleanplate.errors import CleanplateError


class Sam2Tracker:
    """Tracks each object in the subshots where it has prompts. `model_path` must be empty."""

    def __init__(self, model_path: str) -> None:
        if model_path:
            raise CleanplateError(
                "only deeplab has a trained model: set model to it, or clear trained"
            )

    def list_objects(self, prompts: Prompts) -> list[str]:
        """Return the names of the prompted objects."""
        return prompts.names

    def track_objects(
        self, inputs: SegmentInputs, tracks: Sequence[Sequence[ObjectTrack]]
    ) -> dict[str, DetectionStore]:
        """See `Tracker`."""
        detections = {track.name: DetectionStore() for track in tracks[0]}
        for subshot_tracks in tracks:
            for track in subshot_tracks:
                track.track_subshot(detections[track.name])
            resolve_conflicts([track for track in subshot_tracks if track.prompts], detections)
        return detections
