"""Cache the stages that change masks, in blocks of frames that are named by their content."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import DERIVED_FIELDS, HoleMasks, MaskSequence
from cleanplate.engine.storage.store import RecordStore

_INDEX_RECORD = "index"


class MaskResult(NamedTuple):
    """What a mask stage returns."""

    masks: HoleMasks
    flagged_frames: list[int]  # that the user should check


def apply_mask_stage(
    masks: HoleMasks,
    blocks: Iterable[tuple[range, RecordStore]],
    run_stage: Callable[[range], MaskResult],
) -> MaskResult:
    """Return `masks` with what `run_stage(block)` changes on the frames of each block.

    A block's store must be named by all that the stage reads. DERIVED_FIELDS stay as they are,
    and so does the identity of every sequence that the stage does not change.
    """
    sequences: dict[str, MaskSequence] = {}
    flagged_frames: list[int] = []

    def set_mask(name: str, frame: int, mask: np.ndarray, window: Window) -> None:
        if name not in sequences:
            sequences[name] = MaskSequence(getattr(masks, name))
        sequences[name].write_mask(frame, mask, window)

    def load_block(block: range, store: RecordStore) -> bool:
        if (index := store.read_record(_INDEX_RECORD)) is None:
            return False
        for name, offset in zip(index["names"].tolist(), index["offsets"].tolist(), strict=True):
            if (record := store.read_record(f"{name}-{offset}")) is None:
                return False
            set_mask(name, block[offset], record["mask"], Window(*record["window"].tolist()))
        flagged_frames.extend(block[offset] for offset in index["flagged"].tolist())
        return True

    def compute_block(block: range, store: RecordStore) -> None:
        result, names, offsets = run_stage(block), [], []
        for name, sequence in result.masks.get_sequences().items():
            for offset, frame in enumerate(block):
                if name in DERIVED_FIELDS or sequence.shares_mask(getattr(masks, name), frame):
                    continue
                mask = sequence.read_mask(frame, window := sequence.get_window(frame))
                set_mask(name, frame, mask, window)
                store.write_record(f"{name}-{offset}", {"mask": mask, "window": window})
                names.append(name)
                offsets.append(offset)
        flagged_frames.extend(result.flagged_frames)
        flagged = [block.index(frame) for frame in result.flagged_frames]
        store.write_record(_INDEX_RECORD, {"names": names, "offsets": offsets, "flagged": flagged})

    for block, store in blocks:
        if not load_block(block, store):
            compute_block(block, store)
    return MaskResult(replace(masks, **sequences), flagged_frames)
