"""Cache keys, reuse between solves, stored metadata and messages."""

import gc
import json
import pkgutil
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path

import msgspec
import numpy as np
import pytest
from remove_shots import make_disc_mattes, make_texture, paint_object, render_pan

from cleanplate.engine import motion, remove
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove import stages
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.inputs import RemoveInputs, RemoveSettings
from cleanplate.engine.remove.metadata import RemoveMetadata
from cleanplate.engine.remove.render import render_patch
from cleanplate.engine.remove.solver import solve_removal
from cleanplate.engine.stage import Stage
from cleanplate.engine.storage.cache import Cache
from cleanplate.errors import CleanplateError

MATTES = make_disc_mattes(6, (24, 24), (6, 0), 6, (48, 80))
PLATE = paint_object(render_pan(make_texture(0, (100, 140)), 6, size=(48, 80)), MATTES)
SETTINGS = RemoveSettings("propagate", 8, "auto", "draft", 0, 0, 0, None, ())


class ArrayClip:
    def __init__(self, frames):
        self.frames = frames.astype(np.float32)

    def read_window(self, frame, window):
        return self.frames[frame][window.slices]


def solve_shot(mattes=MATTES, context=None, extra_mattes=(), **controls):
    canvas = Window(0, 0, 80, 48)
    shot = Shot(ArrayClip(PLATE), range(6), canvas, canvas)
    inputs = RemoveInputs(ArrayClip(mattes), **dict(extra_mattes))
    context = context or ExecutionContext(1)
    return solve_removal(shot, inputs, replace(SETTINGS, **controls), context)


def render_fills(solve):
    return np.concatenate([render_patch(solve, frame, 1).colour.ravel() for frame in solve.frames])


@pytest.fixture
def estimated_pairs(monkeypatch):
    """Solve once, then list the frame pairs whose motion is estimated again."""
    solve_shot()
    module, calls = import_module("cleanplate.engine.remove.motion"), []
    select_grid = module._select_grid
    monkeypatch.setattr(module, "_select_grid", lambda *a: calls.append(a[1]) or select_grid(*a))
    return calls


@pytest.mark.parametrize("controls", [{"method": "embed"}, {"feather": 4, "grow": 2}])
def test_a_fill_control_or_a_small_margin_reuses_the_motion(estimated_pairs, controls, tmp_path):
    fills = render_fills(solve_shot(**controls))
    assert estimated_pairs == []
    uncached = solve_shot(context=ExecutionContext(1, cache=Cache(tmp_path)), **controls)
    assert estimated_pairs == [0, 1, 2, 3, 4]
    assert np.array_equal(fills, render_fills(uncached))


@pytest.mark.parametrize("controls", [{"quality": "best"}, {"grow": 3}, {"flow": "flownet"}])
def test_a_control_that_affects_motion_invalidates_it(estimated_pairs, controls):
    solve_shot(**controls)
    assert estimated_pairs == [0, 1, 2, 3, 4]


def test_a_matte_edit_invalidates_only_the_adjacent_pairs(estimated_pairs, tmp_path):
    mattes = MATTES.copy()
    mattes[2, 2:6, 30:34] = True  # the tone curve is fitted on frames 1, 3 and 5
    fills = render_fills(solve_shot(mattes))
    assert estimated_pairs == [1, 2]
    uncached = solve_shot(mattes, ExecutionContext(1, cache=Cache(tmp_path)))
    assert np.array_equal(fills, render_fills(uncached))


def test_a_chained_key_covers_upstream_stages_and_a_content_key_does_not():
    first = Stage("first", 1, controls=("a",))
    second, controls = Stage("second", 1, (first,), ("b",)), {"a": 0, "b": 0, "c": 0}
    chained, content = second.compute_chained_key(controls, "x"), second.compute_key(controls, "x")
    assert second.compute_chained_key(controls | {"c": 1}, "x") == chained
    assert second.compute_chained_key(controls | {"a": 1}, "x") != chained
    assert second.compute_chained_key(controls, "y") != chained
    for changed in replace(first, version=2), replace(first, parameters=(1,)):
        assert replace(second, inputs=(changed,)).compute_chained_key(controls, "x") != chained
    assert second.compute_key(controls | {"a": 1}, "x") == content
    assert second.compute_key(controls | {"b": 1}, "x") != content


def test_every_setting_and_parameter_class_is_in_the_solve_key():
    graph = stages.BLEND.list_dependencies()
    controls = {name for stage in graph for name in stage.controls}
    assert controls == {field.name for field in fields(RemoveSettings)}
    declared = [parameters for stage in graph for parameters in stage.parameters]
    for package in remove, motion:
        for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            parameters = getattr(import_module(info.name), "PARAMETERS", None)
            assert parameters is None or parameters in declared, info.name


def test_a_solve_releases_its_device_images_without_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        solve_shot(method="embed", shadow=4)
        assert not [each for each in gc.get_objects() if type(each) is FrameCache]
    finally:
        gc.enable()


def test_stored_metadata_round_trips_through_the_schema():
    path = Path(__file__).parents[2] / "stored/v1/remove.solve/solve.json"
    stored = json.loads(path.read_text())["facts"]
    del stored["recipe"]  # the node's part
    assert json.loads(msgspec.json.encode(msgspec.convert(stored, RemoveMetadata))) == stored
    assert solve_shot().metadata.keys() == stored.keys()


def test_damaged_metadata_is_reported_with_its_key():
    solve = replace(solve_shot(), metadata={"takes": [{"start": 0}], "paint": None})
    with pytest.raises(CleanplateError, match=r"damaged.*grain"):
        render_patch(solve, 0, 1)


@pytest.mark.parametrize("name", ["keep", "avoid", "shade"])
def test_only_a_matte_that_is_empty_on_every_frame_is_reported(name):
    matte, messages = np.zeros_like(MATTES), []
    context = ExecutionContext(1, report_message=messages.append)
    for _ in range(2):  # the second solve is cached
        solve_shot(context=context, extra_mattes={name: ArrayClip(matte)})
    matte[3, :4, :4] = True
    solve_shot(context=context, extra_mattes={name: ArrayClip(matte)})
    assert sum(f"{name} matte is empty" in message for message in messages) == 2
