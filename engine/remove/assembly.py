"""Assemble each frame's record from those of the groups and chunks that contain the frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.engine.storage.solve import get_record_name
from cleanplate.engine.storage.store import Record, RecordStore

_PIXEL_KEYS = "colour", "grainless"  # one row for each pixel where alpha is above 0
_IMAGE_KEYS = "alpha", "origin"


class FrameRecipe(NamedTuple):
    """Where the parts of one frame's record are."""

    solved_index: int  # in the shot, of the frame that was solved: the first of a hold
    # For each group with a hole: the store and the weight of each of its one or two chunks.
    groups: Sequence[Sequence[tuple[RecordStore, float]]]
    channel_count: int


@dataclass(frozen=True)
class AssembledStore(RecordStore):
    """A read-only store whose records are assembled on demand, so that none is written twice."""

    recipes: Mapping[str, FrameRecipe] = field(default_factory=dict)  # by record name

    def read_record(self, name: str) -> Record | None:
        """Return the record `name`, or None if it is not solved or any of its parts is lost."""
        if (recipe := self.recipes.get(name)) is None:
            return None
        solved_name, parts = get_record_name(recipe.solved_index), []
        for chunks in recipe.groups:
            records = [record for store, _ in chunks if (record := store.read_record(solved_name))]
            if len(records) < len(chunks):
                return None
            first, last = records[0], records[-1]
            parts.append(first if first is last else _cross_fade(first, last, chunks[-1][1]))
        if not parts:
            return _create_empty_record(recipe.channel_count)
        record = _join_groups(parts) if parts[1:] else parts[0]
        return record if name == solved_name else record | {"seed": np.array(recipe.solved_index)}


def _create_empty_record(channel_count: int) -> Record:
    """Return the record of a frame without a hole."""
    empty = np.zeros((0, 0), np.uint8)
    return {
        "window": np.array(EMPTY_WINDOW),
        "alpha": empty,
        "origin": empty,
        "colour": np.zeros((0, channel_count), np.float32),
        "grainless": empty.ravel(),
        "sources": np.zeros(0, np.int64),
    }


def _cross_fade(earlier: Record, later: Record, weight: float) -> Record:
    """Return the mix of two fills of one hole, with `weight` (0 to 1) of `later`."""
    grainless = earlier["grainless"] * (1 - weight) + later["grainless"] * weight
    return (later if weight >= 0.5 else earlier) | {
        "colour": earlier["colour"] + np.float32(weight) * (later["colour"] - earlier["colour"]),
        "grainless": np.rint(grainless).astype(np.uint8),
        "sources": np.union1d(earlier["sources"], later["sources"]),
    }


def _join_groups(parts: Sequence[Record]) -> Record:
    """Return one record for the disjoint holes of `parts`."""
    windows = [Window(*part["window"].tolist()) for part in parts]
    window, offsets = Window.from_windows(windows), []
    record: Record = {key: np.zeros(window.shape, np.uint8) for key in _IMAGE_KEYS}
    for part, part_window in zip(parts, windows, strict=True):
        for key in _IMAGE_KEYS:
            record[key][part_window.get_slices_in(window)] |= part[key]
        rows, columns = np.nonzero(part["alpha"])
        offsets.append((rows + part_window.y) * window.width + columns + part_window.x)
    order = np.argsort(np.concatenate(offsets), kind="stable")
    record |= {key: np.concatenate([part[key] for part in parts])[order] for key in _PIXEL_KEYS}
    sources = reduce(np.union1d, (part["sources"] for part in parts))
    return record | {"window": np.array(window), "sources": sources}
