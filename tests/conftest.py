"""Settings for every test: a temporary cache directory, and deterministic property tests."""

import os
import sys

import pytest
from hypothesis import settings

# torch's optimisers import Triton, whose LLVM crashes a process that has loaded the LLVM of a
# system OpenCL driver. No test compiles with it, so it is marked as missing.
sys.modules["triton"] = None

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _use_session_cache(tmp_path_factory):
    """Keep module- and session-scoped fixtures out of the user's cache."""
    os.environ["CLEANPLATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CLEANPLATE_CACHE", str(tmp_path_factory.mktemp("cache")))
