"""The Remove node: its inputs, its views, and every kind of image that a host provides."""

import json
import shutil

import numpy as np
import ofx_shots as shots
import OpenImageIO as oiio
import pytest
from ofx_host import ActionFailedError, Footage, resize_image

import cleanplate
from cleanplate.engine.image.arrays import convert_to_dtype
from cleanplate.onnx_models.flow.learned import FLOWNET_PATH
from cleanplate.plugin.cli import main

pytestmark = pytest.mark.usefixtures("warm_cache")


def add_remove_node(host, plates=None, mattes=None, **values):
    inputs = {
        "Source": Footage(plates or shots.make_plates()),
        "Matte": Footage(mattes or shots.make_mattes()),
    }
    return host.add_node("Remove", inputs, **values)


def test_every_depth_with_and_without_alpha(open_host):
    node = add_remove_node(open_host(negative_row_bytes=True))
    ramp = np.linspace(0.2, 1, shots.WIDTH, dtype=np.float32) * np.ones((shots.HEIGHT, 1), "f")
    for dtype, alpha in ("uint8", True), ("uint16", False), ("float16", True), ("float32", True):
        plates = [
            convert_to_dtype(np.dstack([p, ramp][: 1 + alpha]), dtype) for p in shots.make_plates()
        ]
        mattes = [convert_to_dtype(matte, dtype) for matte in shots.make_mattes()]
        node.connect_input("Source", Footage(plates))
        node.connect_input("Matte", Footage(mattes))
        result, expected = node.render_frame(1003), cleanplate.remove(plates, mattes)[2]
        np.testing.assert_array_equal(result[..., : 3 + alpha], expected, strict=True)
        assert (result[..., :3] != plates[2][..., :3]).any()


def test_alpha_that_the_host_calls_opaque_passes_through(open_host):
    plates = [np.dstack([plate, plate[..., 0]]) for plate in shots.make_plates()]
    result = add_remove_node(open_host(premultiplication="OfxImageOpaque"), plates).render_frame(
        1003
    )
    assert np.array_equal(result[..., 3], plates[2][..., 3])
    shots.assert_same_rgb(
        [result], [cleanplate.remove(shots.make_plates(), shots.make_mattes())[2]]
    )


def test_views_need_no_new_solve(open_host):
    node = add_remove_node(open_host(), feather=3.0)
    node.render_frame(1003, viewer=True)
    for view in "patch", "matte", "origin":
        node.set_values(view=view)
        expected = np.atleast_3d(
            cleanplate.remove(shots.make_plates(), shots.make_mattes(), feather=3, view=view)[2]
        )
        assert np.array_equal(
            node.render_frame(1003, viewer=True)[..., : expected.shape[2]], expected
        )
    assert expected[36, 64].tolist() == [0, 1, 0]
    assert node.get_clip_preferences()["OfxImageEffectPropPreMultiplication"].endswith(
        "Premultiplied"
    )


def test_keep_clean_avoid_and_shade_reach_the_engine(open_host):
    plates, mattes = shots.make_plates(), shots.make_mattes()
    keep, avoid, shade = np.zeros((3, shots.HEIGHT, shots.WIDTH), np.float32)
    keep[:, 62:66], avoid[20:30, :20], shade[52:60, 50:80] = 1, 1, 1
    clean_plate = shots.make_background()
    clean_plate[30:40, 55:75] += 0.05
    node = add_remove_node(open_host(phantom_clips=True))
    for name, frame in {"Keep": keep, "Avoid": avoid, "Shade": shade, "Clean": clean_plate}.items():
        node.connect_input(name, Footage([frame]))
    with pytest.raises(ActionFailedError, match="press Mark clean"):
        node.render_frame(1003)
    node.time = 1003
    node.press_button("mark_clean")
    inputs = {"keep": keep, "avoid": avoid, "shade": shade, "clean": {2: clean_plate}}
    shots.assert_same_rgb(node.render_sequence(), cleanplate.remove(plates, mattes, **inputs))
    node.connect_input("Clean", None)
    with pytest.raises(ActionFailedError, match="no Clean input"):
        node.render_frame(1003)


def test_a_cropped_roto_and_a_moving_data_window_are_aligned(open_host):
    plates, mattes = shots.make_plates(), shots.make_mattes()
    rotos, corners = [], []
    for index, matte in enumerate(mattes):
        x, y = shots.get_centre(index)
        rotos.append(matte[y - 15 : y + 15, x - 15 : x + 15])
        corners.append((x - 15, shots.HEIGHT - y - 15))
    rotos[4], mattes[4] = None, mattes[4] * 0  # a roto with no shape on this frame
    cropped = [plate[:, index:] for index, plate in enumerate(plates)]
    host = open_host(origin=(5, -9))
    source = Footage(cropped, [(index, 0) for index in range(5)])
    rendered = host.add_node(
        "Remove", {"Source": source, "Matte": Footage(rotos, corners)}
    ).render_sequence()
    for index, plate in enumerate(plates):
        plate[:, :index] = np.nan
    expected = cleanplate.remove(plates, mattes)
    shots.assert_same_rgb(rendered, [frame[:, index:] for index, frame in enumerate(expected)])


def test_a_proxy_is_solved_at_its_own_size_with_scaled_lengths(open_host):
    node = add_remove_node(open_host(), grow=4.0)
    proxies = [
        [resize_image(np.atleast_3d(f), 64, 48) for f in s]
        for s in (shots.make_plates(), shots.make_mattes())
    ]
    shots.assert_same_rgb(
        node.render_sequence(scale=(0.5, 0.5)), cleanplate.remove(*proxies, grow=2)
    )


def test_frames_beyond_the_plate_or_the_range(open_host):
    node = add_remove_node(open_host(first_time=0), offset=1001, range="1001-1004")
    shots.assert_same_rgb([node.render_frame(-3)], [shots.make_plates()[0]])  # the host holds it
    shots.assert_same_rgb([node.render_frame(4)], [shots.make_plates()[4]])
    assert 4 not in {index for index, _ in node.clips["Matte"].source.fetch_log}


def test_a_time_beyond_the_stated_range_passes_its_own_frame_through(open_host):
    plate = Footage(
        [np.dstack(pair) for pair in zip(shots.make_plates(), shots.make_mattes(), strict=True)]
    )
    plate.unstated_frame_count = 2
    node = open_host().add_node("Remove", {"Source": plate, "Clean": Footage(shots.make_plates())})
    result = node.render_frame(1005)
    shots.assert_same_rgb([result], [plate.frames[4]])
    assert (result[..., 3] == 1).all()
    node.time = 1005
    with pytest.raises(ActionFailedError, match="frame 1005 is outside the plate"):
        node.press_button("mark_clean")
    plate.frames[4] = None  # no region of definition and no image
    node.connect_input("Matte", Footage(shots.make_mattes()))
    assert not node.render_frame(1005).any()


def test_both_fields_of_an_interlaced_frame_are_read(open_host):
    node = add_remove_node(open_host(interlaced=True))
    expected = cleanplate.remove(shots.make_plates(), shots.make_mattes())[2]
    shots.assert_same_rgb([node.render_frame(1003), node.render_frame(1003.5)], [expected] * 2)


def test_a_thumbnail_is_hatched_and_starts_no_solve(open_host):
    node = add_remove_node(open_host())
    anisotropic = node.render_frame(1003, scale=(0.16, 0.09))
    labelled = node.render_frame(1003, OfxImageEffectPropThumbnailRender="true")
    assert anisotropic.shape == (9, 21, 4) and (labelled[..., :3] != shots.make_plates()[2]).any()
    assert {index for index, _ in node.clips["Source"].source.fetch_log} == {2}
    assert not node.clips["Matte"].source.fetch_log


def test_an_exported_job_renders_what_the_nodes_do(open_host, tmp_path):
    directory = tmp_path / "100% [done]"
    directory.mkdir()
    for frame, plate in enumerate(shots.make_plates(), 1001):
        oiio.ImageBuf(plate).write(str(directory / f"plate.{frame}.exr"))
    host, plate = open_host(first_time=0), Footage(shots.make_plates())
    segment = host.add_node("Segment", {"Source": plate}, offset=1001)
    segment.draw_stroke(shots.make_outline())
    remove = host.add_node("Remove", {"Source": plate, "Matte": segment}, grow=2.0)
    with pytest.raises(ActionFailedError, match="Job file"):
        remove.press_button("export")
    for name, node in {"segment": segment, "remove": remove}.items():
        node.set_values(job=f"{directory}/{name}.json", job_plate=f"{directory}/plate.####.exr")
        node.set_values(job_output=f"{directory}/{name}.####.exr")
    remove.set_values(job_matte=f"{directory}/segment.json")
    segment.press_button("export")
    remove.press_button("export")
    assert str(directory) in remove.messages[-1][1]
    assert json.loads((directory / "remove.json").read_text())["controls"] == {"grow": 2}
    assert not main(["run", str(directory / "remove.json")])
    written = oiio.ImageBuf(str(directory / "remove.1003.exr")).get_pixels()
    shots.assert_same_rgb([remove.render_frame(2)], [written])

    remove.set_values(grow=3.0)
    remove.press_button("export")  # replaces its own earlier export
    assert json.loads((directory / "remove.json").read_text())["controls"] == {"grow": 3}
    (directory / "link.json").symlink_to(directory / "segment.json")
    contents = {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}
    for values, message in (
        ({"job": "plate.1001.exr"}, "not a job file"),
        ({"job": "segment.json"}, "another job"),
        ({"job": "link.json"}, "another job"),
        ({"job": "remove.json", "job_plate": "b.mov", "job_output": "c.mov"}, "another job"),
        ({"job": "c.mov"}, "both the job file and its output"),
    ):
        remove.set_values(**{name: f"{directory}/{value}" for name, value in values.items()})
        with pytest.raises(ActionFailedError, match=message):
            remove.press_button("export")
    assert contents == {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_a_flow_model_replaces_the_choice_in_the_node_and_in_its_job(open_host, tmp_path):
    model, job = tmp_path / "own.onnx", tmp_path / "job.json"
    shutil.copyfile(FLOWNET_PATH, model)
    plates = [np.roll(plate, index, axis=0) for index, plate in enumerate(shots.make_plates())]
    node = add_remove_node(open_host(), plates, flow="dis", grow=4.0)
    classical = node.render_frame(1003)
    node.set_values(flow_file=str(model))
    learned = node.render_frame(1003)
    assert (learned != classical).any()
    shots.assert_same_rgb(
        [learned], [cleanplate.remove(plates, shots.make_mattes(), grow=4, flow="flownet")[2]]
    )

    node.set_values(
        **{f"job_{name}": f"{tmp_path}/{name}" for name in ("plate", "matte", "output")}
    )
    node.set_values(job=str(job))
    node.press_button("export")
    assert json.loads(job.read_text())["controls"] == {"flow": str(model), "grow": 4}

    model.write_text("replaced without notifying the host")
    with pytest.raises(ActionFailedError, match="model"):
        node.render_frame(1003, viewer=True)
    for path, cause in ("own.onnx", "Flow model is own.onnx"), (str(job), "cannot be '/.*FILE"):
        node.set_values(flow_file=path)
        with pytest.raises(ActionFailedError, match=cause):
            node.render_frame(1003)
    node.set_values(flow_file="")
    assert np.array_equal(node.render_frame(1003), classical)


def test_export_paint_frame_writes_the_result_and_its_mask(open_host, tmp_path):
    plates, mattes = (
        shots.make_plates()[:1] * 2 + [shots.make_plates()[0] * 0.99],
        shots.make_mattes(1) * 3,
    )
    node = add_remove_node(open_host(), plates, mattes)
    with pytest.raises(ActionFailedError, match="must be an EXR"):
        node.press_button("export_paint")
    node.set_values(paint_file=str(tmp_path / "paint.####.exr"))
    node.press_button("export_paint")
    frame, image, mask = cleanplate.remove(plates, mattes, first_frame=1001).get_paint_frame()
    for name, expected in ("paint", image), ("paint_mask", mask[..., None]):
        actual = oiio.ImageBuf(str(tmp_path / f"{name}.{frame}.exr")).get_pixels()
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(ActionFailedError, match="already exists"):
        node.press_button("export_paint")
