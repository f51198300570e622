import stat
import sys

import pytest
from ofx_host import Host, Quirks, list_worker_pids

from cleanplate.plugin.ofx import bundle as builder


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """A read-only bundle, in a directory with a space and an accent in its name."""
    bundle_path = builder.install_bundle(tmp_path_factory.mktemp("plug-ins é"))
    for path in bundle_path, *bundle_path.rglob("*"):
        path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    return bundle_path


@pytest.fixture(scope="session")
def _shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shared cache")


@pytest.fixture
def warm_cache(_use_empty_cache, _shared_cache, monkeypatch):
    """For tests that are not about solving: the same shot is then solved only once."""
    monkeypatch.setenv("CLEANPLATE_CACHE", str(_shared_cache))


@pytest.fixture
def open_host(bundle):
    """Return a host factory. Teardown checks for API violations and leaked images or workers."""
    if sys.platform != "linux":
        pytest.skip("the test host runs on Linux")
    hosts = []

    def create_host(**quirks):
        if hosts:
            hosts.pop().close()
        hosts.append(Host(bundle, Quirks(**quirks)))
        return hosts[-1]

    yield create_host
    for host in hosts:
        host.close()
    assert not list_worker_pids()
