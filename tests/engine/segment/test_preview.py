"""A preview reads few frames of a plate that it has seen, and notices one that has changed."""

import numpy as np
from remove_shots import make_disc_mattes, make_texture, paint_object, render_pan

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.pipeline import SegmentSettings, preview_frame
from cleanplate.engine.segment.prompts import Prompts, Stroke

SETTINGS = SegmentSettings("sam2", "", "dis", "draft", "srgb_tx", None, "off")
CANVAS = Window(0, 0, 160, 96)


class DiscClip:
    def __init__(self, radius):
        mattes = make_disc_mattes(9, (80, 48), (0, 0), radius)
        self.frames, self.read_frames = paint_object(render_pan(make_texture(0), 9), mattes), set()

    def read_window(self, frame, window):
        self.read_frames.add(frame)
        return self.frames[frame][window.slices]


def preview_disc(radius):
    clip, prompts = DiscClip(radius), Prompts((Stroke("disc", 4, "add", ((80, 48),)),))
    shot = Shot(clip, range(9), CANVAS, CANVAS)
    area = preview_frame(shot, prompts, SETTINGS, ExecutionContext(1), 4)["disc"].object_mask.area
    assert abs(area / (np.pi * radius**2) - 1) < 0.2
    return clip.read_frames


def test_a_second_preview_reads_only_adjacent_frames_unless_the_plate_has_changed():
    assert preview_disc(14) == set(range(9))
    assert preview_disc(14) == {3, 4, 5}
    assert preview_disc(22) == set(range(9))
