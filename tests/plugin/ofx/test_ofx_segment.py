"""The Segment node: the pen, the script's strokes, keys and views."""

import ctypes
import ctypes.util
import json
import re

import numpy as np
import ofx_shots as shots
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ofx_abi import DEFAULT
from ofx_host import ActionFailedError, Footage

import cleanplate
from cleanplate.engine.image.arrays import convert_to_dtype, convert_to_float
from cleanplate.engine.segment.prompts import Stroke
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.session.outlines import OBJECT_COLOURS
from cleanplate.plugin.session.packed_strokes import pack_drawing, unpack_drawing
from cleanplate.plugin.strokes import Drawing

pytestmark = pytest.mark.usefixtures("warm_cache")


def get_stored_strokes(node):
    return unpack_drawing(node.values["strokes"]).strokes


def test_the_pen_draws_undoes_and_deletes_per_object_and_frame(open_host):
    node = open_host(pixel_aspect=2.0, origin=(-7, 30)).add_node(
        "Segment", {"Source": Footage(shots.make_plates())}
    )
    assert node.call_overlay("PenMotion", OfxInteractPropPenPosition=[5.0, 5.0]) == DEFAULT
    assert node.draw_stroke([(40, 40)]) and not get_stored_strokes(
        node
    )  # a single click is not an outline
    assert node.draw_stroke(shots.make_outline())
    node.set_values(tool="subtract", radius=3.0)
    node.draw_stroke([(1, 2), (-9, 200)])
    node.set_values(tool="add", radius=0.0, object="boom [1] $x")
    node.draw_stroke([(70, 80)])
    node.time = 1003
    node.draw_stroke([(71, 81)])
    outline, subtraction, point, later_point = get_stored_strokes(node)
    assert outline == Stroke("object", 1001, "outline", tuple(shots.make_outline()))
    assert subtraction == Stroke("object", 1001, "subtract", ((1, 2), (-9, 200)), 3)
    assert later_point == Stroke("boom [1] $x", 1003, "add", ((71, 81),))
    drawing = unpack_drawing(node.values["strokes"])
    assert (drawing.size, drawing.pixel_aspect, drawing.first_frame) == ((128, 96), 2, 1001)

    [(colour, ring)] = node.get_overlay_lines()
    assert colour == OBJECT_COLOURS["blue"]
    assert np.allclose(ring[:-1].mean(axis=0), node.convert_to_canonical(71, 81))
    node.time = 1001
    colour, loop = node.get_overlay_lines()[0]
    assert colour == OBJECT_COLOURS["green"]
    assert np.allclose(
        loop,
        [node.convert_to_canonical(*p) for p in (*shots.make_outline(), shots.make_outline()[0])],
    )

    node.press_button("undo")
    assert get_stored_strokes(node) == (outline, subtraction, later_point)
    node.undo_edit()  # the host's own
    assert get_stored_strokes(node) == (outline, subtraction, point, later_point)
    node.press_button("delete")
    assert get_stored_strokes(node) == (outline, subtraction)
    node.set_values(object="object")
    node.press_button("clear")
    assert node.values["strokes"] == ""
    node.set_values(tool="off")
    assert not node.draw_stroke(shots.make_outline()) and not node.get_overlay_lines()


def test_a_stroke_shows_while_the_pen_is_down(open_host):
    node = open_host().add_node("Segment", {"Source": Footage(shots.make_plates())})
    node.set_values(tool="add")
    for action, point in ("PenDown", (5, 6)), ("PenMotion", (25, 26)):
        node.call_overlay(action, OfxInteractPropPenPosition=node.convert_to_canonical(*point))
    [(_, line)] = node.get_overlay_lines()
    assert line.tolist() == [node.convert_to_canonical(5, 6), node.convert_to_canonical(25, 26)]
    assert node._viewer.redraw_count == 2


def create_opengl_context(width, height):
    """Return OpenGL with an offscreen context whose units are pixels, or skip the test."""
    if not (ctypes.util.find_library("EGL") and ctypes.util.find_library("GL")):
        pytest.skip("there is no OpenGL")
    egl, gl, handle = ctypes.CDLL("libEGL.so.1"), ctypes.CDLL("libGL.so.1"), ctypes.c_void_p
    egl.eglGetPlatformDisplay.restype = handle
    egl.eglCreateContext.restype = egl.eglCreatePbufferSurface.restype = handle
    surfaceless, opengl, end = 0x31DD, 0x30A2, 0x3038
    display, config = handle(egl.eglGetPlatformDisplay(surfaceless, None, None)), handle()
    if not (egl.eglInitialize(display, None, None) and egl.eglBindAPI(opengl)):
        pytest.skip("there is no OpenGL that works without a screen")
    offscreen_colour = (ctypes.c_int * 7)(0x3033, 1, 0x3040, 8, 0x3024, 8, end)
    egl.eglChooseConfig(display, offscreen_colour, ctypes.byref(config), 1, (ctypes.c_int * 1)())
    size = (ctypes.c_int * 5)(0x3057, width, 0x3056, height, end)
    surface = handle(egl.eglCreatePbufferSurface(display, config, size))
    context = handle(egl.eglCreateContext(display, config, None, None))
    assert egl.eglMakeCurrent(display, surface, surface, context)
    gl.glOrtho(*map(ctypes.c_double, (0, width, 0, height, -1, 1)))
    gl.glClear(0x4000)
    return gl


def test_a_host_with_no_draw_suite_gets_opengl(open_host):
    host, gl = open_host(draw_suite=False), create_opengl_context(shots.WIDTH, shots.HEIGHT)
    node = host.add_node("Segment", {"Source": Footage(shots.make_plates())}, tool="subtract")
    node.draw_stroke([(10, 20), (90, 20)])
    node.call_overlay("Draw")
    screen, rgb, byte = np.zeros((shots.HEIGHT, shots.WIDTH, 3), np.uint8), 0x1907, 0x1401
    gl.glReadPixels(0, 0, shots.WIDTH, shots.HEIGHT, rgb, byte, screen.ctypes)
    rows, columns = np.nonzero(screen[::-1, :, 0] == 255)
    assert 20 in rows and np.ptp(rows) <= 1
    assert abs(columns.min() - 10) <= 1 and abs(columns.max() - 90) <= 1


def test_json_is_packed_and_is_restored_in_a_host_that_counts_from_zero(open_host):
    plates = shots.make_plates()
    expected = cleanplate.segment(plates, shots.make_strokes_json(), first_frame=1001)
    text = json.dumps(json.loads(shots.make_strokes_json()) | {"first_frame": 1001})
    node = open_host().add_node("Segment", {"Source": Footage(plates)}, strokes=text)
    script = node.values["strokes"]
    assert re.fullmatch(r"cleanplate1:[\w=-]+", script)

    node = open_host(first_time=0, tcl=True).add_node(
        "Segment", {"Source": Footage(plates)}, strokes=script
    )
    rendered = node.render_sequence()
    shots.assert_same_rgb(rendered, plates)
    assert np.array_equal([frame[..., 3] for frame in rendered], list(expected))
    assert shots.is_covering_matte(rendered[4][..., 3], shots.make_disc(4))

    node.set_values(view="overlay")
    assert np.array_equal(node.render_frame(2), rendered[2])


def test_the_viewer_shows_a_drawn_frame_without_tracking(open_host):
    plate = Footage(shots.make_plates(40))
    node = open_host().add_node("Segment", {"Source": plate})
    unmarked = node.render_frame(1001, viewer=True)
    assert not unmarked[..., 3].any()
    assert node.messages[-1][0] == "Warning" and "draw round the object" in node.messages[-1][1]
    with pytest.raises(ActionFailedError, match="draw round the object"):
        node.render_frame(1001)
    node.draw_stroke(shots.make_outline())
    assert shots.is_covering_matte(node.render_frame(1001, viewer=True)[..., 3], shots.make_disc(0))
    assert max(index for index, _ in plate.fetch_log) < 20


def test_keys_are_read_at_the_marked_frames(open_host):
    keys = Footage([shots.make_disc(index) for index in range(3)])
    node = open_host().add_node("Segment", {"Source": Footage(shots.make_plates(3)), "Keys": keys})
    node.set_values(strokes=shots.make_strokes_json())
    with pytest.raises(ActionFailedError, match="press Mark key"):
        node.render_frame(1001)
    node.set_values(strokes="", quality="draft", edge="tight")
    for node.time in 1002, 1003, 1003:
        node.press_button("mark_key")
    assert node.values["key"] == "1002"
    keys.fetch_log.clear()
    assert shots.compute_iou(node.render_frame(1003)[..., 3], shots.make_disc(2)) > 0.8
    assert {index for index, _ in keys.fetch_log} == {1}


def test_a_proxy_gets_a_downscaled_matte(open_host):
    node = open_host().add_node(
        "Segment", {"Source": Footage(shots.make_plates(2))}, strokes=shots.make_strokes_json()
    )
    node.set_values(edge="tight")
    matte = node.render_frame(1002, scale=(0.5, 0.5))[..., 3]
    assert shots.compute_iou(matte, shots.make_disc(1)[::2, ::2]) > 0.8


def test_every_depth_and_overscan(open_host):
    host = open_host()
    host.project = shots.WIDTH - 8, shots.HEIGHT - 20  # the plate has overscan on every side
    node = host.add_node("Segment", quality="draft", edge="tight")
    for dtype in "uint8", "uint16", "float16":
        plate = convert_to_dtype(shots.make_plates()[0], dtype)
        node.connect_input("Source", Footage([plate], [(-3, -5)]))
        if not get_stored_strokes(node):
            node.draw_stroke([(x - 3, y - 15) for x, y in shots.make_outline()])
        result = node.render_frame(1001)
        shots.assert_same_rgb([result], [plate])
        assert shots.compute_iou(convert_to_float(result[..., 3]), shots.make_disc(0)) > 0.8
    assert get_stored_strokes(node)[0].points[0] == (35, 21)


def test_strokes_keep_their_frames_when_the_plate_gains_handles(open_host):
    node = open_host().add_node("Segment", {"Source": Footage(shots.make_plates())})
    node.time = 1002
    node.draw_stroke(shots.make_outline(1))
    document = json.loads(shots.make_strokes_json(1002)) | {"first_frame": 1001}
    texts = node.values["strokes"], json.dumps(document)
    node = open_host(first_time=997).add_node("Segment", {"Source": Footage(shots.make_plates(13))})
    for text in texts:
        node.set_values(strokes=text)
        line_counts = [len(node.get_overlay_lines()) for node.time in (998, 1002)]
        assert line_counts == [0, 1]
    node.time = 1020
    assert not node.draw_stroke(shots.make_outline())
    assert "frame 1020 is outside the plate" in node.messages[-1][1]


def test_handles_in_a_host_that_counts_from_zero_give_a_warning_until_offset_is_set(open_host):
    plates = shots.make_plates(3)
    node = open_host(first_time=0).add_node("Segment", {"Source": Footage(plates[1:])})
    node.draw_stroke(shots.make_outline(1))
    node.connect_input("Source", Footage(plates))
    node.set_values(quality="draft")
    node.render_frame(1)
    assert node.has_persistent_message and "correct Frame offset" in node.messages[-1][1]
    node.set_values(offset=-1)
    assert shots.is_covering_matte(node.render_frame(1)[..., 3], shots.make_disc(1))
    assert not node.has_persistent_message


@pytest.mark.parametrize(("support", "repeat_level"), [("works", "Warning"), ("missing", "Log")])
def test_a_subshot_with_no_prompt_is_reported(open_host, support, repeat_level):
    inputs = {"Source": Footage(shots.make_plates(3))}
    values = {"strokes": shots.make_strokes_json(), "cuts": "1002", "quality": "draft"}
    node = open_host(persistent_messages=support).add_node("Segment", inputs, **values)
    node.render_sequence()
    assert [level for level, _ in node.messages] == ["Warning", repeat_level, repeat_level]
    assert "1002-1003" in node.messages[0][1] and "runs on" not in node.messages[0][1]
    assert node.has_persistent_message == (support == "works")


@pytest.mark.parametrize(
    ("host_name", "expected_name"),
    [
        *((name, name) for name in ("ofx_scene_log", "ofx_display_sdr", "ofx_display_hdr")),
        ("ofx_raw", ""),
    ],
)
def test_a_basic_colour_space_reaches_the_solve_and_the_job(
    open_host, tmp_path, host_name, expected_name
):
    node = open_host(colorspace=host_name).add_node(
        "Segment", {"Source": Footage(shots.make_plates(1))}
    )
    node.set_values(strokes=shots.make_strokes_json(), quality="draft", job=f"{tmp_path}/job.json")
    node.set_values(job_plate=f"{tmp_path}/plate.mov", job_output=f"{tmp_path}/matte.####.png")
    node.press_button("export")
    controls = json.loads((tmp_path / "job.json").read_text())["controls"]
    assert controls.get("colorspace", "") == expected_name
    if host_name == "ofx_scene_log":  # one solve is enough to cover the path
        node.set_values(solve=f"{tmp_path}/solve")
        node.press_button("lock")
        assert Solve.open_saved(tmp_path / "solve").metadata["colorspace"] == expected_name


def test_a_missing_model_is_reported(open_host, monkeypatch, tmp_path):
    for name in "CLEANPLATE_DATA", "CLEANPLATE_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    node = open_host().add_node(
        "Segment", {"Source": Footage(shots.make_plates(2))}, strokes=shots.make_strokes_json()
    )
    with pytest.raises(ActionFailedError, match=r"model.*CLEANPLATE_WEIGHTS"):
        node.render_frame(1001)


points = st.tuples(st.floats(-9999, 9999), st.floats(-9999, 9999))
names = st.text("ab[]$\\{}é ", min_size=1).map(str.strip).filter(bool)
stroke_strategy = st.builds(
    Stroke, names, st.integers(-99, 9999), st.just("add"), st.tuples(points, points)
)


@given(st.lists(stroke_strategy, max_size=4))
def test_packing_is_lossless_and_has_no_tcl_syntax(strokes):
    drawing = Drawing(tuple(strokes))
    assert re.fullmatch(r"[\w:=-]*", pack_drawing(drawing), re.ASCII)
    assert unpack_drawing(pack_drawing(drawing)) == drawing


def test_damaged_and_newer_strokes_are_refused():
    packed = pack_drawing(unpack_drawing(shots.make_strokes_json()))
    with pytest.raises(CleanplateError, match="damaged"):
        unpack_drawing(packed[:-8])
    with pytest.raises(CleanplateError, match="newer"):
        unpack_drawing(packed.replace("cleanplate1", "cleanplate2"))
