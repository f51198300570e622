"""Renders are never stale and locks stay valid, although hosts do not report input changes."""

import os
import shutil
from collections import Counter

import numpy as np
import ofx_shots as shots
import pytest
from ofx_host import ActionFailedError, Footage

import cleanplate

FRAME_COUNT = 15


def build_graph(host, count=5, **values):
    plate, matte = Footage(shots.make_plates(count)), Footage(shots.make_mattes(count))
    return host.add_node("Remove", {"Source": plate, "Matte": matte}, **values), plate, matte


def clear_fetch_logs(*inputs):
    for footage in inputs:
        footage.fetch_log.clear()


@pytest.mark.usefixtures("warm_cache")
@pytest.mark.parametrize("per_frame", [False, True])
def test_a_final_run_checks_the_shot_once_and_equals_a_cold_render(open_host, per_frame):
    node, plate, matte = build_graph(open_host(sequence_per_frame=per_frame), FRAME_COUNT)
    before = node.render_sequence()
    clear_fetch_logs(plate, matte)
    shots.assert_same_rgb(node.render_sequence(), before)
    assert set(Counter(index for index, _ in plate.fetch_log).values()) <= {1, 2}
    assert len(matte.fetch_log) <= 2 * FRAME_COUNT

    for index in 1, 2:
        plate.frames[index] = shots.make_plates(seed=1)[index]
    after = node.render_frame(1001)
    assert (after != before[0]).any()
    shots.assert_same_rgb([after], [cleanplate.remove(plate.frames, matte.frames)[0]])


@pytest.mark.usefixtures("warm_cache")
def test_segment_joins_the_check_once_however_often_it_is_fetched(open_host):
    host, plate = open_host(sequence_per_frame=True), Footage(shots.make_plates())
    segment = host.add_node("Segment", {"Source": plate}, strokes=shots.make_strokes_json())
    remove = host.add_node("Remove", {"Source": segment, "Matte": segment}, grow=2.0)
    remove.render_sequence()
    clear_fetch_logs(plate)
    remove.render_sequence()
    assert len(plate.fetch_log) <= 4 * 5
    matte = Footage(shots.make_mattes())
    remove.connect_input("Matte", matte)
    remove.render_frame(1005, viewer=True)
    for edit, checks_shot in ({"tool": "add"}, False), ({"objects": "object"}, True):
        clear_fetch_logs(matte)
        segment.set_values(**edit)
        remove.render_frame(1004 + checks_shot, viewer=True)
        assert (len({index for index, _ in matte.fetch_log}) == 5) == checks_shot

    plate.frames[0] = np.roll(plate.frames[0], 3, axis=0)
    fresh = host.add_node("Segment", {"Source": plate}, strokes=shots.make_strokes_json())
    remove.render_frame(1005)
    assert np.array_equal(segment.render_frame(1005, viewer=True), fresh.render_frame(1005))


@pytest.mark.usefixtures("warm_cache")
def test_scrubbing_fetches_little_and_still_notices_every_edit(open_host):
    node, plate, matte = build_graph(open_host(), FRAME_COUNT)
    node.press_button("analyse")
    node.render_frame(1001, viewer=True)
    clear_fetch_logs(plate, matte)
    for frame in range(1002, 1001 + FRAME_COUNT):
        rendered = node.render_frame(frame, viewer=True)
    assert len(plate.fetch_log) + len(matte.fetch_log) <= 6 * FRAME_COUNT

    plate.frames[FRAME_COUNT - 2] = plate.frames[FRAME_COUNT - 2] + np.float32(
        0.02
    ) * shots.make_background(1)
    expected = cleanplate.remove(plate.frames, matte.frames)[-1]
    assert (expected != rendered[..., :3]).any()
    shots.assert_same_rgb(
        [node.render_frame(1000 + FRAME_COUNT, viewer=True)], [expected]
    )  # a source frame is checked immediately

    matte.frames[0] = shots.make_disc(0, 20)[..., None]  # other frames are checked round-robin
    max_fetch_count = 0
    for _ in range(2 * FRAME_COUNT):
        clear_fetch_logs(matte)
        node.render_frame(1000 + FRAME_COUNT, viewer=True)
        max_fetch_count = max(max_fetch_count, len({index for index, _ in matte.fetch_log}))
    assert max_fetch_count == FRAME_COUNT


def test_a_solve_that_is_deleted_from_the_cache_is_recomputed(open_host):
    node = build_graph(open_host())[0]
    before = node.render_frame(1002, viewer=True)
    shutil.rmtree(os.environ["CLEANPLATE_CACHE"])
    assert np.array_equal(node.render_frame(1002, viewer=True), before)


def test_a_lock_survives_edits_and_new_handles_and_solves_nothing(open_host, tmp_path, monkeypatch):
    node, plate, matte = build_graph(open_host())
    with pytest.raises(ActionFailedError, match="Solve folder is empty"):
        node.press_button("lock")
    script = {"solve": str(tmp_path / "locked")}
    node.set_values(**script)
    node.press_button("lock")
    assert (tmp_path / "locked" / "solve.json").exists()
    locked = node.render_sequence()
    shots.assert_same_rgb(locked, cleanplate.remove(plate.frames, matte.frames))

    monkeypatch.setenv("CLEANPLATE_CACHE", str(tmp_path / "farm"))
    node, plate, matte = build_graph(open_host(background=True), grow=9.0, **script)
    plate.frames[0] = plate.frames[0] + 0.01
    shots.assert_same_rgb([node.render_frame(frame) for frame in range(1002, 1006)], locked[1:])
    assert len(plate.fetch_log) == 4 and not matte.fetch_log and not (tmp_path / "farm").exists()
    with pytest.raises(ActionFailedError, match=r"frame 1001 has changed since it was locked"):
        node.render_frame(1001)
    proxy = node.render_frame(1003, scale=(0.5, 0.5))[..., :3]
    assert np.abs(proxy - locked[2][::2, ::2, :3])[:40].max() < 0.1

    handle = shots.make_plates(seed=2)[3]
    for first in 1000, 0:  # the second host renumbers the shot
        node, plate, matte = build_graph(open_host(first_time=first), **script)
        node.connect_input("Source", Footage([handle, *plate.frames]))
        node.connect_input("Matte", Footage([matte.frames[3], *matte.frames]))
        rendered = node.render_sequence()
        shots.assert_same_rgb(rendered[1:], locked)
        assert rendered[0][36, 85, 0] < 0.5  # the handle is solved, not passed through


@pytest.mark.usefixtures("warm_cache")
@pytest.mark.parametrize("inputs", [["Source"], ["Source", "Matte"]], ids=str)
def test_a_lock_survives_an_edit_to_a_matte_in_the_sources_alpha(open_host, tmp_path, inputs):
    rgba_plate = Footage(
        [np.dstack(pair) for pair in zip(shots.make_plates(), shots.make_mattes(), strict=True)]
    )
    node = open_host().add_node("Remove", dict.fromkeys(inputs, rgba_plate), solve=str(tmp_path))
    node.press_button("lock")
    before = node.render_frame(1002)
    assert (before[..., 3] == 1).all()
    rgba_plate.frames[1][..., 3] = 0
    assert np.array_equal(node.render_frame(1002), before)


def test_a_lock_is_never_made_from_garbage(open_host, tmp_path):
    node, plate, matte = build_graph(
        open_host(garbage_on_buttons=True), solve=str(tmp_path / "locked")
    )
    node.press_button("lock")
    assert not (tmp_path / "locked").exists()
    shots.assert_same_rgb(node.render_sequence(), cleanplate.remove(plate.frames, matte.frames))
    assert node.progress and (tmp_path / "locked" / "solve.json").exists()


@pytest.mark.usefixtures("warm_cache")
def test_a_locked_segment_needs_no_strokes(open_host, tmp_path):
    inputs = {"Source": Footage(shots.make_plates())}
    node = open_host().add_node(
        "Segment", inputs, strokes=shots.make_strokes_json(), solve=str(tmp_path)
    )
    node.press_button("lock")
    before = node.render_frame(1004)
    node.set_values(strokes="")
    assert before[..., 3].any() and np.array_equal(node.render_frame(1004), before)
