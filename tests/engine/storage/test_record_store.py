"""A record is returned intact, reported as absent, or fails with the real cause."""

import errno
import pickle
from pathlib import Path

import numpy as np
import pytest

from cleanplate.engine.storage.store import RecordStore
from cleanplate.errors import MachineError

RECORD = {"floats": np.arange(6.0), "bytes": np.ones((2, 3), np.uint8)}


def summarise_record(record):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in record.items()}


def make_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.fixture
def store(tmp_path):
    store = RecordStore(tmp_path)
    store.write_record("record", RECORD)
    return store


def test_a_record_with_any_byte_changed_or_truncated_is_absent_or_intact(store):
    path, expected = store.get_record_path("record"), summarise_record(RECORD)
    assert summarise_record(store.read_record("record")) == expected
    content = path.read_bytes()
    for index, byte in enumerate(content):
        variants = [
            content[:index] + bytes([byte ^ bits]) + content[index + 1 :] for bits in (1, 64, 255)
        ]
        for damaged in (content[:index], *variants):
            path.write_bytes(damaged)
            record = store.read_record("record")
            assert record is None or summarise_record(record) == expected, index


@pytest.mark.parametrize("error_type", [MemoryError, SystemError, RecursionError])
def test_a_failure_of_the_process_is_not_damage(store, monkeypatch, error_type):
    monkeypatch.setattr(np.lib.format, "read_array", make_failing_function(error_type()))
    with pytest.raises(error_type):
        store.read_record("record")


@pytest.mark.parametrize("code", [errno.EIO, errno.EMFILE, errno.EACCES])
def test_a_read_error_is_not_damage(store, monkeypatch, code):
    monkeypatch.setattr(Path, "read_bytes", make_failing_function(OSError(code, "the cause")))
    with pytest.raises(MachineError, match=r"cannot read .*record\.npz: the cause"):
        store.read_record("record")


def test_another_user_s_cached_record_is_a_cache_miss(tmp_path, monkeypatch):
    store = RecordStore(tmp_path, is_cached=True)
    store.write_record("record", RECORD)
    monkeypatch.setattr(Path, "read_bytes", make_failing_function(PermissionError()))
    assert store.read_record("record") is None


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_not_loaded(store, tmp_path):
    payload = TouchOnUnpickle(tmp_path / "executed")
    np.savez(store.get_record_path("objects"), payload=np.array([payload], object))
    store.get_record_path("pickle").write_bytes(pickle.dumps(payload))
    assert store.read_record("objects") is None
    assert store.read_record("pickle") is None
    assert not payload.path.exists()
