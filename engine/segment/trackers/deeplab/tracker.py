"""Train or load the network, and track every subshot with it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.prompts import Prompts
from cleanplate.engine.segment.trackers.deeplab.propagation import SubshotPropagator
from cleanplate.engine.segment.trackers.deeplab.training import load_or_train
from cleanplate.engine.segment.trackers.object_track import ObjectTrack
from cleanplate.engine.storage.files import OutputExistsError, write_atomically
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.onnx_models.deeplab.model import TrainedModel


class DeepLabTracker:
    """Uses the model at `model_path`, or trains one and saves it there unless the path is empty."""

    def __init__(self, model_path: str) -> None:
        self._path, self._model = model_path, None
        try:
            if model_path:
                self._model = TrainedModel.from_bytes(Path(model_path).read_bytes(), model_path)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise CleanplateError(f"cannot read {model_path}: {explain_os_error(error)}") from None

    def list_objects(self, prompts: Prompts) -> list[str]:
        """Return the objects of the saved model if there is one, else the prompted objects."""
        names = self._model.object_names if self._model else prompts.names
        for name in prompts.names:
            if name not in names:
                raise CleanplateError(
                    f"{self._path} was trained on {', '.join(names)} but not {name}: "
                    "use those names, or name a new file to train again"
                )
        return names

    def track_objects(
        self, inputs: SegmentInputs, tracks: Sequence[Sequence[ObjectTrack]]
    ) -> dict[str, DetectionStore]:
        """See `Tracker`. An object with no prompt at all is searched for in every subshot."""
        model = self._model or self._train_model(inputs, tracks)
        detections = {name: DetectionStore() for name in model.object_names}
        prompted_names = {track.name for row in tracks for track in row if track.prompts}
        for subshot, row in zip(inputs.subshots, tracks, strict=True):
            active = [track for track in row if track.prompts or track.name not in prompted_names]
            if not active:
                continue
            propagator = SubshotPropagator(inputs, model, subshot)
            for track in active:
                store = detections[track.name]
                track.track_subshot(store, wires_only=True)
                keyframes = {frame: store[frame].object_mask for frame in track.prompts}
                for frame, mask in propagator.track_object(track.name, keyframes):
                    store[frame] = replace(store[frame], object_mask=mask)
        return detections

    def _train_model(
        self, inputs: SegmentInputs, tracks: Sequence[Sequence[ObjectTrack]]
    ) -> TrainedModel:
        """Train on all keyframes. SAM 2 tracks an object to the keyframes of the other objects."""
        keyframes = {
            frame: [track.detect_frame(frame).object_mask for track in row]
            for row in tracks
            for frame in sorted({frame for track in row for frame in track.prompts})
        }
        if all(mask.is_empty for masks in keyframes.values() for mask in masks):
            raise CleanplateError(
                "deeplab has no mask to train on: outline the object, or use sam2"
            )
        defining_frames = {n for row in tracks for track in row for n in track.defining_frames}
        names = [track.name for track in tracks[0]]
        model = load_or_train(inputs, names, keyframes, keyframes.keys() - defining_frames)
        if self._path:
            _save_model(Path(self._path), model.to_bytes())
        return model


def _save_model(path: Path, content: bytes) -> None:
    """Write `content` to `path`, unless another job has saved a model there during training."""
    try:
        with write_atomically(path, replace=False) as partial_path:
            partial_path.write_bytes(content)
    except OutputExistsError:
        if not path.is_file() or path.read_bytes() != content:
            raise CleanplateError(
                f"another job saved a different model as {path}: name a new file in `trained`"
            ) from None
