"""Groups, chunks and partial solves: what an edit recomputes, and that no bit depends on it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove import chunks, pipeline
from cleanplate.engine.remove.groups import split_groups
from cleanplate.engine.remove.hole_masks import HoleMasks

SIZE, FRAME_COUNT = (48, 200), 40
CONTROLS = {"effects": "off", "cuts": "none", "quality": "draft"}
TRUTH = render_pan(make_texture(0, (100, 300)), FRAME_COUNT, (0.5, 0), SIZE)
MATTES = make_disc_mattes(FRAME_COUNT, (20, 24), (4, 0), 4, SIZE)
PLATE = paint_object(TRUTH, MATTES)


@pytest.fixture
def spans(monkeypatch):
    """Scale the chunks down to a short shot, and list the frames of each span that is analysed."""
    lengths = {"max_unsplit_frames": 16, "chunk_frames": 8, "fade_frames": 2, "margin_frames": 4}
    monkeypatch.setattr(chunks, "PARAMETERS", replace(chunks.PARAMETERS, **lengths))
    analysed, analyse_span = [], pipeline.Pipeline.analyse_span

    def record_span(self, *arguments):
        analysed.append(arguments[-1].frames)
        return analyse_span(self, *arguments)

    monkeypatch.setattr(pipeline.Pipeline, "analyse_span", record_span)
    return analysed


def test_an_edit_recomputes_only_nearby_chunks_and_gives_the_bits_of_a_cold_solve(
    spans, monkeypatch, tmp_path
):
    result = list(cleanplate.remove(PLATE, MATTES, **CONTROLS, threads=1))
    assert compute_rmse(result, TRUTH, MATTES) < 0.01
    mattes = MATTES.copy()
    mattes[19, 26:31, 94:99] = True
    spans.clear()
    edited = cleanplate.remove(PLATE, mattes, **CONTROLS, threads=1)
    assert not np.array_equal(edited[19], result[19])
    assert spans == [range(12, 30)]
    warm = [edited[index] for index in np.random.default_rng(0).permutation(FRAME_COUNT)]
    assert set(spans) == {range(4, 22), range(12, 30)}
    assert len(spans) <= 3

    monkeypatch.setenv("CLEANPLATE_CACHE", str(tmp_path / "cache"))
    cold = cleanplate.remove(PLATE, mattes, **CONTROLS, threads=6, solve=tmp_path / "solve")
    assert np.array_equal(warm, [cold[n] for n in np.random.default_rng(0).permutation(len(cold))])


def test_all_chunks_have_one_grain(spans, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.03, PLATE[:20].shape).astype(np.float32)
    cleanplate.remove(PLATE[:20] + noise, MATTES[:20], **CONTROLS, solve=tmp_path / "solve")[0]
    (take,) = json.loads((tmp_path / "solve/solve.json").read_text())["facts"]["takes"]
    assert len(spans) > 1
    assert np.mean(take["grain"]["deviations"]) == pytest.approx(0.03, rel=0.3)


def test_a_hole_that_is_revealed_far_away_is_filled_from_there(spans):
    mattes = np.repeat(MATTES[10:11], FRAME_COUNT, axis=0)
    mattes[-1] = False
    truth = render_pan(make_texture(0, (100, 300)), FRAME_COUNT, (0.05, 0), SIZE)
    result = cleanplate.remove(paint_object(truth, mattes), mattes, **CONTROLS)
    assert compute_rmse(result[:12], truth[:12], mattes[:12]) < 0.02
    assert spans.count(range(FRAME_COUNT)) == 1


@settings(max_examples=40)
@given(st.integers(-9, 9), st.integers(1, 700))
def test_the_chunks_cover_a_sequence_and_their_spans_contain_them(first, count):
    frames = range(first, first + count)
    planned = chunks.plan_chunks(frames, has_distant_inputs=False)
    assert [frame for chunk in planned for frame in chunk.core] == list(frames)
    for chunk in planned:
        assert chunk.spans[-1].frames == frames
        assert all(set(chunk.frames) <= set(s.targets) <= set(s.frames) for s in chunk.spans)


def count_groups(*mattes):
    masks, canvas = HoleMasks(), Window(0, 0, *mattes[0].shape[:0:-1])
    union = np.any(mattes, axis=0)
    for frame, matte in enumerate(union):
        masks.hole.write_mask(frame, matte, canvas)
    groups = split_groups(masks, range(len(union)), canvas)
    for frame, matte in enumerate(union):
        holes = [group.hole.read_mask(frame, canvas) > 0 for group in groups]
        assert np.array_equal(np.sum(holes, axis=0), matte)
        for group, hole in zip(groups, holes, strict=True):
            assert np.array_equal(group.other_holes.read_mask(frame, canvas) > 0, matte & ~hole)
    return len(groups)


def test_holes_are_grouped_unless_they_stay_far_apart():
    def make_mattes(start, speed=(0, 0)):
        return make_disc_mattes(10, start, speed, 8, (360, 640))

    corner, opposite = make_mattes((20, 20)), make_mattes((600, 340))
    assert count_groups(corner, opposite) == 2
    assert count_groups(corner, opposite, make_mattes((60, 40))) == 2
    assert count_groups(corner, make_mattes((600, 340), (-62, -34))) == 1  # they meet
    early = np.arange(10)[:, None, None] < 5
    assert count_groups(corner & early, opposite & ~early) == 1  # no frame has both


def test_far_holes_are_both_filled_and_nothing_between_them_changes():
    size = 260, 400
    truth = render_pan(make_texture(0), 8, (2, 0), size)
    discs = [make_disc_mattes(8, start, (6, 0), 7, size) for start in [(20, 20), (330, 240)]]
    mattes = discs[0] | discs[1]
    assert count_groups(*discs) == 2
    plate = paint_object(truth, mattes)
    result = np.stack(list(cleanplate.remove(plate, mattes, feather=1, effects="off")))
    assert all(compute_rmse(result, truth, disc) < 0.01 for disc in discs)
    assert np.array_equal(result[:, 40:220], plate[:, 40:220])
