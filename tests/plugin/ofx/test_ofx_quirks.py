"""Segment into Remove, from the pen to the render, under each quirk of real hosts."""

import numpy as np
import ofx_shots as shots
import pytest
from ofx_host import ActionFailedError, Footage

import cleanplate

pytestmark = pytest.mark.usefixtures("warm_cache")

QUIRKS = {
    "time from zero": {"first_time": 0},
    "offset bounds": {"origin": (-13, 40)},
    "negative row bytes": {"negative_row_bytes": True, "row_padding": 3},
    "pixel aspect": {"pixel_aspect": 2.0},
    "tiles": {"tiles": True},
    "regions are ignored": {"ignores_regions": True},
    "a sequence for every frame": {"sequence_per_frame": True},
    "masks cannot be fetched": {"masks_fail": True},
    "unconnected clips are reported as connected": {"phantom_clips": True},
    "one input": {"filter_context": True},
    "a message blocks renders": {"persistent_messages": "blocks"},
    "no persistent messages": {"persistent_messages": "missing"},
    "null persistent messages": {"persistent_messages": "null"},
    "refused persistent messages": {"persistent_messages": "refused"},
    "strings pass through TCL": {"tcl": True},
    "numbers need ranges": {"clamps_numbers": True},
    "garbage on a button press": {"garbage_on_buttons": True},
    "no draw suite": {"draw_suite": False},
    "Nuke": {
        "name": "uk.co.thefoundry.nuke",
        "tiles": True,
        "tcl": True,
        "persistent_messages": "blocks",
    },
    "Resolve": {"name": "DaVinciResolve", "phantom_clips": True, "garbage_on_buttons": True},
}


@pytest.mark.parametrize("quirks", QUIRKS.values(), ids=QUIRKS)
def test_segment_feeds_remove(open_host, quirks):
    host, plates = open_host(**quirks), shots.make_plates()
    options = {"first_frame": 1001, "pixel_aspect": host.quirks.pixel_aspect}
    mattes = list(cleanplate.segment(plates, shots.make_strokes_json(), **options))
    expected = cleanplate.remove(plates, mattes, grow=2, **options)

    plate = Footage(plates)
    segment = host.add_node("Segment", {"Source": plate})
    inputs = (
        {"Source": segment} if host.quirks.filter_context else {"Source": plate, "Matte": segment}
    )
    remove = host.add_node("Remove", inputs, grow=2.0)
    with pytest.raises(ActionFailedError, match="the Cleanplate node that feeds"):
        remove.render_frame(host.quirks.first_time)
    assert segment.messages[0][0] == "Error" and "draw round the object" in segment.messages[0][1]

    assert segment.draw_stroke(shots.make_outline())
    if host.quirks.garbage_on_buttons:
        remove.press_button("analyse")
    rendered = remove.render_sequence()
    shots.assert_same_rgb(rendered, expected)
    assert all((frame[..., 3] == 1).all() for frame in rendered)
    assert not segment.has_persistent_message and not remove.has_persistent_message
    assert np.abs(rendered[2][..., :3] - shots.make_background()).max() < 0.1


def test_the_hosts_python_and_libraries_stay_out_of_the_worker(open_host, monkeypatch, tmp_path):
    for name in "numpy.py", "encodings.py", "libz.so.1", "libstdc++.so.6", "libm.so.6":
        (tmp_path / name).write_text("invalid")
    for name in "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    inputs = {"Source": Footage(shots.make_plates()), "Matte": Footage(shots.make_mattes())}
    result = open_host().add_node("Remove", inputs).render_frame(1003)
    assert np.abs(result[..., :3] - shots.make_background()).max() < 0.1


def test_controls_meet_the_limits_of_every_host(open_host):
    host = open_host()
    segment, remove = host.add_node("Segment"), host.add_node("Remove")
    assert list(segment.clips) == ["Source", "Keys", "Output"]
    assert list(remove.clips) == ["Source", "Matte", "Keep", "Clean", "Avoid", "Shade", "Output"]
    for node in segment, remove:
        for parameter in node.parameters.values():
            assert parameter["OfxParamPropHint"]
            assert len(parameter["OfxPropLabel"]) <= 12  # Flame truncates longer labels
        top_level = [p for p in node.parameters.values() if not p["OfxParamPropParent"]]
        assert (
            len([p for p in top_level if p.kind != "Group" and not p["OfxParamPropSecret"]]) <= 10
        )
    filter_node = open_host(filter_context=True).add_node("Remove")
    assert (
        list(filter_node.clips) == ["Source", "Output"]
        and "mark_clean" not in filter_node.parameters
    )
