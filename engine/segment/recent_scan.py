"""Let a preview reuse the latest scan of its plate, so that a stroke reads only a few frames.

Nothing identifies a host's plate but its pixels, so the scan is only a guess. Each frame is
compared with it before its pixels are used, and so nothing is cached under a wrong hash.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.cache import Cache
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.store import RecordStore

_RECORD_NAME = "scan"


class FrameScan(NamedTuple):
    """The result of scanning consecutive frames."""

    frame_hashes: Mapping[int, str]  # by frame number
    subshots: list[range]


class StaleScanError(Exception):
    """A frame differs from the scan."""


class RecentScan:
    """The latest scan of a shot with the frames and geometry of `shot`, and these `cuts`."""

    def __init__(self, shot: Shot, cuts: Sequence[int] | None, cache: Cache) -> None:
        key = shot.frames.start, shot.frames.stop, shot.canvas, shot.display, cuts
        self._store: RecordStore = cache.open_store("recent scan", key)

    def write_scan(self, scan: FrameScan) -> None:
        """Replace the stored scan."""
        bounds = [scan.subshots[0].start, *(subshot.stop for subshot in scan.subshots)]
        hashes = list(scan.frame_hashes.values())
        self._store.write_record(_RECORD_NAME, {"bounds": bounds, "hashes": hashes})

    def read_scan(self, frames: Iterable[int]) -> FrameScan | None:
        """Return the stored scan, if there is one that includes `frames`."""
        if (record := self._store.read_record(_RECORD_NAME)) is None:
            return None
        bounds = record["bounds"].tolist()
        hashes = dict(enumerate(record["hashes"].tolist(), bounds[0]))
        subshots = [range(*each) for each in pairwise(bounds)]
        return FrameScan(hashes, subshots) if hashes.keys() >= set(frames) else None


class VerifiedPlate:
    """A Clip of the plate of `shot` that raises StaleScanError for a frame that has changed."""

    def __init__(self, shot: Shot, frame_hashes: Mapping[int, str]) -> None:
        self._shot, self._frame_hashes, self._verified = shot, frame_hashes, set[int]()

    def read_window(self, frame: int, window: Window) -> Image:
        """See `Clip`."""
        plate, canvas = self._shot.plate, self._shot.canvas
        if frame in self._verified:
            return plate.read_window(frame, window)
        image = plate.read_window(frame, canvas)
        if hash_array(image) != self._frame_hashes[frame]:
            raise StaleScanError
        self._verified.add(frame)
        return image[window.slices]
