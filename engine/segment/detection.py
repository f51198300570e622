"""The result of tracking one object on one frame, and its storage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask
from cleanplate.engine.segment.wire_fit import CONTROL_POINT_COUNT, Wire
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.engine.storage.store import Record, RecordStore


@dataclass(frozen=True)
class Detection:
    """One object on one frame. The default value means that the object is absent."""

    object_mask: LogitMask = EMPTY_MASK  # without the wires
    predicted_iou: float = 0  # the tracker's estimate of the accuracy of `object_mask`
    # SAM 2's object pointer (256,), which it attends to on later frames.
    pointer: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    # Wires stacked on axis 0. A wire is NaN while it is lost.
    wires: Wire = field(default_factory=lambda: np.zeros((0, CONTROL_POINT_COUNT, 4), np.float32))

    @staticmethod
    def from_record(record: Record) -> "Detection":
        """Return the detection that `to_record` stored."""
        mask = LogitMask.from_record(record)
        return Detection(mask, float(record["quality"]), record["pointer"], record["wires"])

    def to_record(self) -> Record:
        """Return the stored arrays."""
        record = self.object_mask.to_record() | {"quality": np.array(self.predicted_iou)}
        return record | {"pointer": self.pointer, "wires": self.wires}

    @cached_property
    def content_hash(self) -> str:
        """A cache key for the mask and the wires."""
        return self.object_mask.content_hash + hash_array(self.wires.ravel())

    @property
    def visible_wires(self) -> Wire:
        """The rows of `wires` that are not lost."""
        return self.wires[np.isfinite(self.wires[:, 0, 0])]

    @property
    def is_empty(self) -> bool:
        """Whether there is neither a mask nor a visible wire."""
        return self.object_mask.is_empty and not len(self.visible_wires)


class DetectionStore:
    """One object's detections by frame number, on disk. An unset frame is an empty detection."""

    def __init__(self) -> None:
        self._arrays = ScratchFile()

    def __setitem__(self, frame: int, detection: Detection) -> None:
        for key, array in detection.to_record().items():
            self._arrays[frame, key] = array[None]

    def __getitem__(self, frame: int) -> Detection:
        if (frame, "window") not in self._arrays:
            return Detection()
        keys = Detection().to_record()
        return Detection.from_record({key: self._arrays[frame, key][0] for key in keys})


def load_or_detect(store: RecordStore, key: str, detect: Callable[[], Detection]) -> Detection:
    """Return the detection cached in `store` under `key`; on a miss, cache `detect()` first."""
    if record := store.read_record(key):
        return Detection.from_record(record)
    detection = detect()
    store.write_record(key, detection.to_record())
    return detection
