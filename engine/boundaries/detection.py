"""Combine the detectors of cuts, jump cuts and dissolves."""

from collections.abc import Callable

from cleanplate.engine.boundaries import cuts, dissolves, jump_cuts
from cleanplate.engine.boundaries import thumbnails as comparison
from cleanplate.engine.boundaries.thumbnails import ThumbnailSequence
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.engine.storage.store import RecordStore

# With every version of the detectors that changes a result, increment the number.
DETECTION_KEY = 1, *(repr(each.PARAMETERS) for each in (comparison, cuts, dissolves, jump_cuts))


def find_boundaries(
    thumbnails: ThumbnailSequence,
    store: RecordStore,
    read_ignored: Callable[[int], Mask] | None = None,
) -> list[int]:
    """Return the sorted indices of the frames that begin a subshot. A dissolve is a subshot.

    `store` must be named by the thumbnails' content. `read_ignored(index)` gives the pixels (bool)
    of a thumbnail that may change abruptly within a take.
    """
    name = hash_json(DETECTION_KEY)
    if record := store.read_record(name):
        correlations, starts = record["correlations"].tolist(), record["starts"].tolist()
    else:
        correlations = cuts.measure_correlations(thumbnails)
        starts = cuts.find_cuts(thumbnails, correlations)
        for frames in dissolves.find_dissolves(thumbnails):
            starts += frames.start, frames.stop
        store.write_record(name, {"correlations": correlations, "starts": starts})
    return sorted({*starts, *jump_cuts.find_jump_cuts(thumbnails, correlations, read_ignored)})
