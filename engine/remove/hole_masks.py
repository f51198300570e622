"""Per-frame masks, stored on disk as crops."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.image.window import EMPTY_WINDOW, Window, crop_or_pad
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.scratch import ScratchFile

DERIVED_FIELDS = "alpha", "hole", "core"  # of HoleMasks: `derive_holes` computes them


@dataclass(eq=False)
class _Crop:
    window: Window
    file: ScratchFile
    key: int  # in `file`

    @cached_property
    def content_hash(self) -> str:
        return f"{self.window[:2]}{hash_array(self.file[self.key])}"


class MaskSequence:
    """One uint8 mask (0 to 255) per frame, initially that of `base` or else zero."""

    def __init__(self, base: "MaskSequence | None" = None) -> None:
        self._crops: dict[int, _Crop] = {} if base is None else dict(base._crops)
        self._file = ScratchFile()

    @property
    def is_empty(self) -> bool:
        """Whether the mask is zero on every frame."""
        return not self._crops

    def write_mask(self, frame: int, mask: Mask, data_window: Window) -> None:
        """Set the mask of `frame` to `mask` (bool or uint8), which covers `data_window`."""
        bounds = EMPTY_WINDOW if data_window.is_empty else Window.from_mask(mask)
        self._crops.pop(frame, None)
        if not bounds.is_empty:
            crop = mask[bounds.slices]
            self._file[frame] = crop * np.uint8(255) if mask.dtype == bool else crop
            self._crops[frame] = _Crop(bounds.translate_window(*data_window[:2]), self._file, frame)

    def add_mask(self, frame: int, mask: Mask, data_window: Window) -> None:
        """Set the mask of `frame` to its union with `mask` (bool), which covers `data_window`."""
        union = data_window | self.get_window(frame)
        existing = self.read_mask(frame, union) > 0
        self.write_mask(frame, existing | crop_or_pad(mask, data_window, union), union)

    def get_window(self, frame: int) -> Window:
        """Return the bounding window of the non-zero pixels, which may be empty."""
        return self._crops[frame].window if frame in self._crops else EMPTY_WINDOW

    def read_mask(self, frame: int, window: Window) -> Mask:
        """Return the mask over `window`, which may extend past the canvas."""
        bounds = self.get_window(frame)
        if (bounds & window).is_empty:
            return np.zeros(window.shape, np.uint8)
        crop, rows = self._crops[frame], (bounds & window)._replace(x=bounds.x, width=bounds.width)
        pixels = crop.file.read_rows(crop.key, rows.y - bounds.y, rows.height)
        return crop_or_pad(pixels, rows, window)

    def share_mask(self, other: "MaskSequence", frame: int) -> None:
        """Set the mask of `frame`, which must be zero, to that of `other`, without a copy."""
        if frame in other._crops:
            self._crops[frame] = other._crops[frame]

    def shares_mask(self, other: "MaskSequence", frame: int) -> bool:
        """Return whether the mask of `frame` is the very one that `other` has."""
        return self._crops.get(frame) is other._crops.get(frame)

    def renumber_frames(self, source_frames: Mapping[int, int]) -> "MaskSequence":
        """Return a sequence whose frame N is frame `source_frames[N]` of this one."""
        result, crops = MaskSequence(), self._crops
        result._crops = {new: crops[old] for new, old in source_frames.items() if old in crops}
        return result

    def hash_mask(self, frame: int) -> str:
        """Return a content hash of the mask and its position."""
        return self._crops[frame].content_hash if frame in self._crops else ""


@dataclass(frozen=True)
class HoleMasks:
    """The input mattes, thresholded to 0 or 255, and the masks that are derived from them."""

    matte: MaskSequence = field(default_factory=MaskSequence)
    keep: MaskSequence = field(default_factory=MaskSequence)
    avoid: MaskSequence = field(default_factory=MaskSequence)  # never a source, in any image
    shade: MaskSequence = field(default_factory=MaskSequence)
    effects: MaskSequence = field(default_factory=MaskSequence)  # a source only as a last resort
    alpha: MaskSequence = field(default_factory=MaskSequence)  # `matte`, grown and feathered
    hole: MaskSequence = field(default_factory=MaskSequence)  # all that is filled: alpha or shade
    # The hole without a small grow or feather. Motion and grids depend on it instead of `hole`.
    core: MaskSequence = field(default_factory=MaskSequence)
    other_holes: MaskSequence = field(default_factory=MaskSequence)  # that other groups fill

    def get_sequences(self) -> dict[str, MaskSequence]:
        """Return every field by name."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def get_excluded_window(self, frame: int) -> Window:
        """Return the bounding window of `read_excluded` with a margin of zero."""
        sequences = self.hole, self.other_holes, self.avoid
        return Window.from_windows(sequence.get_window(frame) for sequence in sequences)

    def read_excluded(self, frame: int, window: Window, margin: int) -> Mask:
        """Return the plate's pixels (bool) that no stage may sample or estimate motion from.

        They are the `avoid` mask, and the holes of all groups dilated by `margin` pixels.
        """
        excluded = self.avoid.read_mask(frame, window) > 0
        for holes in self.hole, self.other_holes:
            bounds = holes.get_window(frame)
            if not (bounds.is_empty or (inner := bounds.expand_window(margin) & window).is_empty):
                padded = inner.expand_window(margin)
                hole = dilate_mask(holes.read_mask(frame, padded), margin)
                excluded[inner.get_slices_in(window)] |= hole[inner.get_slices_in(padded)] > 0
        return excluded

    def hash_frame(self, frame: int) -> list[str]:
        """Return content hashes of the masks that determine which pixels are background."""
        sequences = self.hole, self.other_holes, self.avoid, self.keep
        return [sequence.hash_mask(frame) for sequence in sequences]
