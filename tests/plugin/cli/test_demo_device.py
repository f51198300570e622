"""The demo needs an OpenCL device, and says so before it does any work."""

import pytest

from cleanplate.engine.execution import ExecutionContext
from cleanplate.errors import MachineError
from cleanplate.plugin.cli.demo import run_demo


def test_a_missing_device_is_reported_before_any_file_is_written(tmp_path):
    with pytest.raises(MachineError, match="no OpenCL device"):
        run_demo(tmp_path, ExecutionContext(1, device="an absent device"))
    assert list(tmp_path.iterdir()) == []
