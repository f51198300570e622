"""The sequences stage: split a subshot into the sequences of distinct frames that are solved.

A held frame is solved once. Blank frames (black, white or the end of a fade) are solved apart from
the others, whose motion is then estimated across the gap.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from itertools import groupby

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import HoleMasks
from cleanplate.engine.scan import PlateIndex


@dataclass(frozen=True)
class SequenceParameters:
    """A frame's contrast is a percentile of the differences between adjacent thumbnail pixels."""

    difference_percentile: float = 85  # higher differences may be bars or burnt-in text
    min_differences: int = 100  # outside the hole; with fewer, the whole frame is measured
    reference_percentile: float = 75  # of the frames' contrasts
    max_blank_contrast: float = 0.05  # as a fraction of the subshot's reference
    max_blank_subshot_contrast: float = 0.03  # as a fraction of the shot's reference
    max_empty_hold: int = 4  # frames; a longer one without a hole stays, as a source of 3-D patches


PARAMETERS = SequenceParameters()


@dataclass(frozen=True)
class FrameSequence:
    """Distinct frames of one subshot, which the later stages see under consecutive numbers."""

    holds: dict[int, list[int]]  # by consecutive number: the identical frames of the shot
    is_blank: bool

    @property
    def frames(self) -> range:
        """The consecutive numbers. The first is also a frame number of the shot."""
        return range(min(self.holds), max(self.holds) + 1)

    @property
    def shot_frames(self) -> dict[int, int]:
        """The first frame of each hold."""
        return {number: hold[0] for number, hold in self.holds.items()}

    def renumber_values[Value](self, values: Mapping[int, Value]) -> dict[int, Value]:
        """Return `values`, keyed by frame of the shot, keyed by the number of that frame's hold."""
        holds = self.holds.items()
        return {number: values[f] for number, hold in holds for f in hold if f in values}

    def renumber_masks(self, masks: HoleMasks) -> HoleMasks:
        """Return the shot's `masks` under the consecutive numbers."""
        sequences, frames = masks.get_sequences().values(), self.shot_frames
        return HoleMasks(*(sequence.renumber_frames(frames) for sequence in sequences))


@dataclass(frozen=True)
class RenumberedClip:
    """A Clip whose frame N is frame `source_frames[N]` of `clip`."""

    clip: Clip
    source_frames: Mapping[int, int]

    def read_window(self, frame: int, window: Window) -> Image:
        """See `Clip`."""
        return self.clip.read_window(self.source_frames[frame], window)


def plan_sequences(
    shot: Shot,
    plate_index: PlateIndex,
    masks: HoleMasks,
    input_hashes: Mapping[int, Hashable],
    clean_frames: Collection[int],
) -> list[FrameSequence]:
    """Return sequences that partition the shot.

    Consecutive frames with equal `input_hashes` form a hold, unless several are in `clean_frames`.
    """
    contrasts = {
        frame: _measure_contrast(shot, plate_index.thumbnails[frame], masks.hole.get_window(frame))
        for frame in shot.frames
    }
    percentile, sequences = PARAMETERS.reference_percentile, []
    shot_reference = np.percentile(list(contrasts.values()), percentile)
    for frames in plate_index.subshots:
        holds: list[list[int]] = []
        for _, group in groupby(frames, input_hashes.__getitem__):
            run = list(group)
            is_still = (
                len(run) > PARAMETERS.max_empty_hold and masks.hole.get_window(run[0]).is_empty
            )
            cross_fades = sum(frame in clean_frames for frame in run) > 1
            holds += [[frame] for frame in run] if is_still or cross_fades else [run]
        values = np.array([contrasts[hold[0]] for hold in holds])
        is_blank = values < PARAMETERS.max_blank_contrast * np.percentile(values, percentile)
        is_blank |= values.max() < PARAMETERS.max_blank_subshot_contrast * shot_reference
        groups = [([hold for hold, blank in zip(holds, is_blank, strict=True) if not blank], False)]
        for blank, indices in groupby(range(len(holds)), is_blank.__getitem__):
            if blank:
                groups.append(([holds[index] for index in indices], True))
        sequences += [
            FrameSequence(dict(enumerate(group, group[0][0])), blank)
            for group, blank in groups
            if group
        ]
    return sequences


def _measure_contrast(shot: Shot, thumbnail: Image, hole: Window) -> float:
    """Return the contrast of `thumbnail`, which shows the display window, outside `hole`."""
    image = cv2.resize(thumbnail, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    x, y, width, height = (hole & shot.display).translate_window(-shot.display.x, -shot.display.y)
    y_scale, x_scale = np.divide(image.shape, shot.display.shape)
    masked = image.copy()
    if not hole.is_empty:
        rows = slice(int(y * y_scale), int((y + height) * y_scale) + 1)
        masked[rows, int(x * x_scale) : int((x + width) * x_scale) + 1] = np.nan
    for pixels in masked, image:
        differences = np.concatenate([np.diff(pixels, axis=axis).ravel() for axis in (0, 1)])
        differences = np.sort(np.abs(differences[~np.isnan(differences)]))
        if len(differences) >= PARAMETERS.min_differences:
            break
    return float(differences[int(len(differences) * PARAMETERS.difference_percentile / 100)])
