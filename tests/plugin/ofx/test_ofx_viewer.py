"""What an artist sees and does in the viewer and the panel."""

import numpy as np
import ofx_shots as shots
import pytest
from ofx_host import NATRON_QUIRKS, ActionFailedError, Footage, list_worker_pids, resize_image

from cleanplate.plugin.session.outlines import OBJECT_COLOURS
from cleanplate.plugin.session.packed_strokes import unpack_drawing

HALF_SCALE = 0.5, 0.5
uses_warm_cache = pytest.mark.usefixtures("warm_cache")


def build_remove(host, **values):
    plate, matte = Footage(shots.make_plates()), Footage(shots.make_mattes())
    return host.add_node("Remove", {"Source": plate, "Matte": matte}, **values), plate, matte


def get_strokes(node):
    return unpack_drawing(node.values["strokes"]).strokes


@pytest.mark.parametrize("quirks", [{}, NATRON_QUIRKS], ids=["a bar", "a message"])
def test_a_viewer_solve_shows_progress_and_ends_at_an_edit_or_esc(open_host, quirks):
    plate, matte = Footage(shots.make_plates(150)), Footage(shots.make_mattes(150))
    node = open_host(**quirks).add_node("Remove", {"Source": plate, "Matte": matte})
    node.on_poll = lambda: node.has_shown_progress and node.set_values(grow=1.0)
    if quirks:  # Natron would show a failure as a black viewer
        shots.assert_same_rgb([node.render_frame(1002, viewer=True)], plate.frames[1:2])
    else:
        with pytest.raises(ActionFailedError):
            node.render_frame(1002, viewer=True)
    assert not node.has_persistent_message and node.progress_bar_count == 0

    node.progress, node.messages = [], []
    node.on_poll = lambda: node.has_shown_progress and node.send_key("Esc")
    shots.assert_same_rgb([node.render_frame(1002, viewer=True)], plate.frames[1:2])
    assert "was stopped" in node.messages[-1][1] and "was stopped" in node.get_readout()
    node.on_poll = lambda: None
    matte.fetch_log.clear()
    node.render_frame(1003, viewer=True)
    assert not matte.fetch_log
    with pytest.raises(ActionFailedError, match="press Analyse"):  # never the plate in its place
        node.render_frame(1003)
    node.set_values(range="1001-1005")
    assert node.render_frame(1003, viewer=True)[36, 64, 0] < 0.5


@uses_warm_cache
def test_one_solve_serves_smaller_scales_and_clones_and_still_notices_edits(open_host):
    node, plate, matte = build_remove(open_host(**NATRON_QUIRKS))
    assert node.get_readout() == "Not solved"
    draft = {"OfxImageEffectPropRenderQualityDraft": 1}
    assert node.render_frame(1003, HALF_SCALE, viewer=True, **draft)[18, 32, 0] > 0.5
    assert not matte.fetch_log
    node.press_button("analyse")
    assert not node.messages and node.values["status"].startswith("Solved. No frame is doubtful")
    assert "Remove runs on" in node.values["status"]

    full, clone = node.render_frame(1003, viewer=True), node.clone_instance()
    for instance, scale in (node, 0.5), (clone, 0.25):
        proxy = instance.render_frame(1003, (scale, scale), viewer=True, **draft)
        assert np.abs(proxy - resize_image(full, *proxy.shape[1::-1])).max() < 0.1
        assert node.get_readout().startswith("Solved. ")
    assert len(list_worker_pids()) == 1

    plate.frames = [frame * np.float32(0.5) for frame in plate.frames]
    proxy = node.render_frame(1001, (0.5, 0.5), viewer=True)
    assert np.abs(proxy[18, 11, :3] - 0.5 * shots.make_background()[36, 22]).max() < 0.05
    assert node.get_readout().startswith("Solved at 50% size")
    node.set_values(grow=2.0)
    assert node.values["status"].startswith("Stale")


@uses_warm_cache
def test_only_lock_locks_and_it_disables_the_controls_of_the_solve(open_host, tmp_path):
    def list_disabled(node):
        return [n for n, p in node.parameters.items() if p["OfxParamPropEnabled"] == 0]

    host = open_host()
    node, plate, matte = build_remove(host, solve=str(tmp_path))
    node.render_frame(1001)
    assert not (tmp_path / "solve.json").exists() and not list_disabled(node)
    node.press_button("lock")
    reopened = host.restore_node("Remove", {"Source": plate, "Matte": matte}, node.values)
    for each in node, reopened:
        assert {"grow", "method", "mark_clean"} <= set(list_disabled(each))
        assert not {"grain", "view", "unlock"} & set(list_disabled(each))
        assert each.parameters["grow"]["OfxPropLabel"] == "Grow (locked)"
        assert each.values["status"].startswith("Locked") and not each.messages
    node.press_button("unlock")
    assert not list_disabled(node) and node.parameters["grow"]["OfxPropLabel"] == "Grow"
    assert not node.values["status"].startswith("Locked") and (tmp_path / "solve.json").exists()


@uses_warm_cache
def test_from_two_new_nodes_to_a_lock_the_viewer_is_never_black(open_host, tmp_path):
    host, plates = open_host(), shots.make_plates()
    segment = host.add_node("Segment", {"Source": Footage(plates)})
    remove = host.add_node("Remove", {"Source": segment})
    shots.assert_same_rgb([remove.render_frame(1001, viewer=True)], plates[:1])
    assert {level for level, _ in segment.messages + remove.messages} == {"Warning"}
    assert "draw round the object" in segment.messages[-1][1]

    segment.draw_stroke(shots.make_outline())
    matte = segment.render_frame(1001, viewer=True)[..., 3]
    [(colour, edge)] = segment.get_overlay_lines("segments")
    rows, columns = np.nonzero(matte)
    corners = [segment.convert_to_canonical(f(columns), f(rows)) for f in (np.min, np.max)]
    assert np.allclose([edge.min(axis=0), edge.max(axis=0)], np.sort(corners, axis=0), atol=1)
    assert colour == OBJECT_COLOURS["green"]

    remove.set_values(solve=str(tmp_path))
    remove.press_button("lock")  # a host may hold the preview, so this waits for a render
    assert remove.values["status"].startswith("Waiting")
    assert segment.get_readout("preview_revision")
    before = remove.render_frame(1003, viewer=True)
    assert remove.get_readout().startswith("Locked")
    segment.set_values(view="overlay")
    assert np.array_equal(remove.render_frame(1003, viewer=True), before)
    segment.time = 1003
    hatch, _ = (points for _, points in segment.get_overlay_lines("segments"))
    assert np.allclose(hatch[::2].sum(axis=1), hatch[1::2].sum(axis=1))  # diagonal
    centre = segment.convert_to_canonical(*shots.get_centre(2))
    assert np.linalg.norm(hatch - centre, axis=1).max() < shots.RADIUS + 12


@pytest.mark.parametrize("quirks", [{}, NATRON_QUIRKS], ids=["one block a step", "merged steps"])
def test_each_stroke_is_one_undo_step(open_host, quirks):
    node = open_host(**quirks).add_node("Segment", {"Source": Footage(shots.make_plates())})
    node.set_values(tool="add")
    node.render_values = dict(node.values) if quirks else None  # a render is running
    for x in range(3):
        node.draw_stroke([(x, 9)])
    node.render_values = None
    node.undo_edit()
    node.draw_stroke([(7, 9)])
    node.press_button("delete")
    for expected in [0, 1, 7], [0, 1], [0], []:
        node.undo_edit()
        assert [stroke.points[0][0] for stroke in get_strokes(node)] == expected


def test_keys_choose_the_tool_and_buttons_step_through_objects_and_frames(open_host):
    node = open_host(first_time=0).add_node("Segment", {"Source": Footage(shots.make_plates())})
    node.set_values(offset=1001, object="boom")
    for key in "]]][":
        node.send_key(key)
    for node.time, key in (1, "Shift"), (3, "Ctrl"):
        node.send_key(key)
        node.draw_stroke([(5, 5)])
        node.send_key(key, "KeyUp")
    node.set_values(object="stand")
    node.draw_stroke(shots.make_outline())
    kinds = [(stroke.kind, stroke.radius) for stroke in get_strokes(node)]
    assert kinds == [("add", 2), ("subtract", 2), ("outline", 0)]
    assert node.parameters["strokes"]["OfxParamPropSecret"]
    expected = "boom (green): frames 1002, 1004\nstand (blue): frame 1004"
    assert node.get_readout("object_list") == expected
    node.press_button("next_object")
    assert node.values["object"] == "boom"
    node.time = 2
    for button, time in ("previous_marked", 1), ("next_marked", 3), ("next_marked", 1):
        node.press_button(button)
        assert node.time == time


def test_a_host_that_gives_no_other_frames_is_told_so(open_host):
    node = build_remove(open_host(only_current_frame=True))[0]
    with pytest.raises(ActionFailedError, match=r"only the current frame.*cleanplate remove"):
        node.render_frame(1001)


@uses_warm_cache
def test_the_doubtful_frames_are_named_marked_and_stepped_to(open_host):
    plates, mattes = shots.make_plates(), shots.make_mattes()
    mattes[2] = shots.make_disc(2, 30)
    inputs = {"Source": Footage(plates), "Matte": Footage(mattes)}
    node = open_host().add_node("Remove", inputs)
    node.press_button("next_doubtful")
    assert node.time == 1003 and "Doubtful: frame 1003." in node.values["status"]
    [(_, box)] = node.get_overlay_lines("segments")
    assert np.ptp(box[:, 1]) == 61
    node = open_host(timeline_suite=False).add_node("Remove", inputs)
    node.press_button("previous_doubtful")
    assert node.messages == [("Message", "Go to frame 1003.")]
