"""The cache counts, evicts and clears what Cleanplate wrote, and nothing else."""

import os
import time

import numpy as np
import pytest

from cleanplate.engine.storage.cache import Cache
from cleanplate.engine.storage.store import RecordStore

RECORD = {"window": np.zeros(1000, np.uint8)}


def list_tree(directory):
    return sorted(directory.rglob("*"))


def set_age(directory, seconds):
    os.utime(directory, (time.time() - seconds,) * 2)


def evict_everything(directory):
    for child in directory.iterdir():
        set_age(child, 9000)
    Cache(directory, limit_bytes=0).evict_entries()


def clear_cache(directory):
    Cache(directory).clear_entries()


@pytest.fixture(params=[evict_everything, clear_cache])
def empty_cache(request):
    return request.param


def test_the_least_recently_used_idle_stores_are_evicted(tmp_path):
    stores = [Cache(tmp_path).open_store(index) for index in range(4)]
    for index, store in enumerate(stores):
        store.write_record("record", RECORD)
        set_age(store.directory, 9000 - index)
    cache = Cache(tmp_path, limit_bytes=2 * stores[0].get_record_path("record").stat().st_size)
    cache.open_store(0)
    cache.evict_entries()
    assert [store.directory.exists() for store in stores] == [True, False, False, True]
    Cache(tmp_path, limit_bytes=0).evict_entries()  # store 0 is in use by another job
    assert [store.directory.exists() for store in stores] == [True, False, False, False]


def test_a_job_s_own_store_is_evicted_only_when_it_has_finished(tmp_path):
    cache = Cache(tmp_path, limit_bytes=0)
    store = cache.open_store("key")
    store.write_record("record", RECORD)
    cache.evict_entries()
    assert store.read_record("record")
    cache.evict_entries(finished=True)
    assert list_tree(tmp_path) == []


def test_foreign_directories_with_hash_names_stay(tmp_path, empty_cache):
    directories = [tmp_path / (digit * 32) for digit in "012345"]
    for directory in directories:
        directory.mkdir()
    (directories[0] / "script.nk").write_text("Root {}")
    (directories[1] / "frame-000000.npz").write_text("not a zip file")
    RecordStore(directories[2]).write_record("model", {"weights": np.ones(3)})
    RecordStore(directories[3]).write_record("frame-000000", RECORD | {"seal": "a saved solve"})
    (directories[4] / ("a" * 32)).touch()
    expected = list_tree(tmp_path)
    assert Cache(tmp_path).list_entries() == []
    empty_cache(tmp_path)
    assert list_tree(tmp_path) == expected


def test_foreign_files_inside_a_store_stay(tmp_path, empty_cache):
    store = Cache(tmp_path).open_store("key")
    np.savez(store.directory / "frame-000000.npz", **RECORD)
    (store.directory / ("a" * 32)).write_text("not a journal entry")
    (store.directory / "renders").mkdir()
    RecordStore(store.directory / "renders", is_cached=True).write_record("copy", RECORD)
    store.get_record_path("link").symlink_to(store.directory / "frame-000000.npz")
    expected = list_tree(tmp_path)
    store.write_record("frame-000000", RECORD)
    (store.directory / ("b" * 32)).touch()
    (store.directory / ".record.0123456789ab.cleanplate-partial").touch()
    [entry] = Cache(tmp_path).list_entries()
    assert entry.size == store.get_record_path("frame-000000").stat().st_size
    empty_cache(tmp_path)
    assert list_tree(tmp_path) == expected


def test_a_symlink_to_a_store_is_not_followed(tmp_path, empty_cache):
    store = Cache(tmp_path / "other").open_store("key")
    store.write_record("record", RECORD)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / store.directory.name).symlink_to(store.directory)
    expected = list_tree(tmp_path)
    empty_cache(tmp_path / "cache")
    assert list_tree(tmp_path) == expected


def test_stores_of_the_first_release_are_deleted(tmp_path, empty_cache):
    removal, tracking = RecordStore(tmp_path / ("a" * 32)), RecordStore(tmp_path / ("b" * 32))
    removal.write_record("facts", {"json": "{}"})
    for name in "frame-000000", "motion-000000", "wide-motion-000000":
        removal.write_record(name, RECORD)
    tracking.write_record("c" * 32, RECORD)
    empty_cache(tmp_path)
    assert list_tree(tmp_path) == []
