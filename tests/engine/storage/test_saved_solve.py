"""solve.json's schema, and saving into a directory that is not empty."""

import json
import math

import numpy as np
import pytest

from cleanplate.engine.storage.solve import Solve, get_record_name
from cleanplate.engine.storage.store import RecordStore
from cleanplate.errors import CleanplateError


@pytest.fixture
def make_solve(tmp_path_factory):
    def create_solve(value):
        store = RecordStore(tmp_path_factory.mktemp("store"))
        for index in range(2):
            store.write_record(get_record_name(index), {"value": value})
        metadata = {"value": np.float64(value), "score": math.inf}
        return Solve("remove", store, range(1001, 1003), {"plate": ["a", "b"]}, metadata)

    return create_solve


def read_values(directory):
    solve = Solve.open_saved(directory)
    return [solve.read_record(frame)["value"] for frame in solve.frames]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_the_manifest_has_the_stored_keys(tmp_path, make_solve):
    saved = make_solve(1).save_copy(tmp_path)
    assert json.loads((tmp_path / "solve.json").read_text()) == {
        "version": 1,
        "node": "remove",
        "frames": [1001, 1002],
        "prints": {"plate": ["a", "b"]},
        "facts": {"value": 1, "score": math.inf},
        "seal": saved.solve_id,
    }
    assert Solve.open_saved(tmp_path) == saved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "frames": "a new layout"}, "newer Cleanplate"),
        ({"frames": [1001, 10**30]}, "one hash for each frame"),
        ({"prints": {"matte": ["a", "b"]}}, "one hash for each frame"),
        ({"facts": []}, r"damaged.*\$\.facts"),
        ({"node": 3}, r"damaged.*\$\.node"),
    ],
)
def test_an_invalid_manifest_is_refused(tmp_path, make_solve, change, message):
    make_solve(1).save_copy(tmp_path)
    path = tmp_path / "solve.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CleanplateError, match=message):
        Solve.open_saved(tmp_path)


@pytest.mark.parametrize("name", ["solve.json", "frame-000000.npz"])
def test_saving_never_replaces_a_foreign_file(tmp_path, make_solve, name):
    with (tmp_path / name).open("wb") as file:
        np.savez(file, points=np.arange(3))
    expected = read_files(tmp_path)
    with pytest.raises(CleanplateError, match=name):
        make_solve(1).save_copy(tmp_path)
    assert read_files(tmp_path) == expected


def test_saving_never_replaces_another_solve(tmp_path, make_solve):
    make_solve(1).save_copy(tmp_path)
    make_solve(1).save_copy(tmp_path)  # a retry of the same job succeeds
    with pytest.raises(CleanplateError, match="another solve"):
        make_solve(2).save_copy(tmp_path)
    assert read_values(tmp_path) == [1, 1]


def test_an_interrupted_copy_is_replaced(tmp_path, make_solve):
    make_solve(1).save_copy(tmp_path)
    (tmp_path / "solve.json").unlink()
    make_solve(2).save_copy(tmp_path)
    assert read_values(tmp_path) == [2, 2]


def test_the_winner_of_a_race_to_save_is_intact(tmp_path, make_solve, monkeypatch):
    winner, loser = make_solve(1), make_solve(2).save_copy(tmp_path / "loser")
    read_record = RecordStore.read_record

    def replace_first_record(store, name):
        if store == winner.store and name == get_record_name(1):
            first_name = get_record_name(0)
            RecordStore(tmp_path).write_record(first_name, read_record(loser.store, first_name))
        return read_record(store, name)

    monkeypatch.setattr(RecordStore, "read_record", replace_first_record)
    winner.save_copy(tmp_path)
    assert read_values(tmp_path) == [1, 1]
