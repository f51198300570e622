"""Device discovery, program builds and queues, including their effects on the calling process."""

import ctypes
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cleanplate.cl_kernels import compat, discovery, program, queue
from cleanplate.cl_kernels.compat import POCL_PLATFORM
from cleanplate.cl_kernels.device import explain_device_errors
from cleanplate.cl_kernels.discovery import list_device_names, open_device
from cleanplate.cl_kernels.ops.common import compute_squares
from cleanplate.errors import MachineError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc or libc")


def run_python(source):
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    "prelude",
    [
        "",
        "import cv2; cv2.ocl.haveOpenCL()",
        "import pyopencl\nwith contextlib.suppress(pyopencl.Error): pyopencl.get_platforms()",
    ],
    ids=["nothing", "opencv", "pyopencl"],
)
def test_discovery_ignores_what_is_loaded_and_preserves_the_environment(prelude):
    output = run_python(f"""
import contextlib, os
{prelude}
environment = dict(os.environ)
from cleanplate.cl_kernels import discovery
discovery.open_device()
assert os.environ == environment, os.environ.items() ^ environment.items()
print(discovery.list_device_names())
""")
    assert output == str(list_device_names())


@linux_only
def test_opening_a_device_preserves_the_signal_handlers():
    run_python("""
from cleanplate.cl_kernels.discovery import open_device
def read_signal_masks():
    lines = [line.split() for line in open("/proc/self/status")]
    return [int(line[1], 16) % 2**31 for line in lines if line[0] in ("SigIgn:", "SigCgt:")]
expected = read_signal_masks()
open_device()
assert read_signal_masks() == expected
""")


@linux_only
def test_a_handler_that_a_driver_replaces_during_enumeration_is_restored(monkeypatch):
    def list_platforms_like_nvidia():
        ctypes.CDLL(None).signal(signal.SIGUSR1, ctypes.c_void_p(signal.SIG_IGN))
        return []

    monkeypatch.setattr(compat, "list_loader_platforms", list_platforms_like_nvidia)
    received = []
    previous_handler = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    try:
        discovery._list_devices.__wrapped__()
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert received == [signal.SIGUSR1]


@pytest.mark.parametrize(
    ("site_directory", "recorded_path", "library_path"),
    [
        ("lib/python3.14/site-packages", "../../libintelocl.so", "lib/libintelocl.so"),
        ("Python/site-packages", "../../Library/bin/intelocl64.dll", "Library/bin/intelocl64.dll"),
        ("target", "lib/libintelocl.so", "target/lib/libintelocl.so"),
        ("target", "../../Library/bin/intelocl64.dll", "target/Library/bin/intelocl64.dll"),
    ],
    ids=["user", "user-windows", "uv-target", "pip-target-windows"],
)
def test_the_cpu_runtime_is_found_outside_the_prefix(
    site_directory, recorded_path, library_path, tmp_path, monkeypatch
):
    metadata_directory = tmp_path / site_directory / "intel_opencl_rt-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "RECORD").write_text(f"{recorded_path},,\n")
    (tmp_path / library_path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / library_path).touch()
    monkeypatch.syspath_prepend(tmp_path / site_directory)
    assert compat.find_cpu_runtime() == (tmp_path / library_path).resolve()


def test_a_cpu_runtime_that_does_not_load_is_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(compat, "list_loader_platforms", list)
    monkeypatch.setattr(compat, "find_cpu_runtime", lambda: tmp_path / "libintelocl.so")
    assert discovery._list_devices.__wrapped__() == []
    assert "libintelocl.so did not load" in caplog.text


def test_the_error_without_devices_names_the_runtime_to_install(monkeypatch):
    monkeypatch.setattr(discovery, "_list_devices", list)
    with pytest.raises(MachineError, match=r"no OpenCL device: .*pip install intel-opencl-rt"):
        open_device.__wrapped__()


def test_a_failed_build_shows_the_compiler_log(monkeypatch):
    monkeypatch.setattr(program, "read_kernel_source", lambda: "kernel void f() { no_such_name; }")
    with pytest.raises(MachineError, match=r"(?s)did not compile.*\n.*no_such_name"):
        open_device.__wrapped__()


def test_a_device_that_is_skipped_is_reported_with_its_log(monkeypatch, caplog):
    device, candidate = open_device(), discovery._list_devices()[0]
    errors = [MachineError("the kernels did not compile\nsample.cl:1: syntax error")]

    def probe_device(*_):
        if errors:
            raise errors.pop()
        return device

    monkeypatch.setattr(discovery, "_list_devices", lambda: [candidate, candidate])
    monkeypatch.setattr(discovery, "_probe_device", probe_device)
    assert open_device.__wrapped__() is device
    assert "sample.cl:1: syntax error" in caplog.text


def test_running_out_of_device_memory_suggests_a_fix():
    with pytest.raises(MachineError, match=r"out of memory.*--device cpu"), explain_device_errors():
        open_device().allocate_array((1 << 20, 1 << 20))


def test_inline_launches_load_no_library_by_name(monkeypatch):
    """pyopencl's wheels rename the loader, so a library named OpenCL may be absent or another."""
    device = open_device()
    monkeypatch.delattr(ctypes, "CDLL")
    with ThreadPoolExecutor(1) as pool:  # a new thread makes a new queue
        squares = pool.submit(lambda: device.download_array(compute_squares(device, 4))).result()
    assert squares.tolist() == [0, 1, 4, 9]


@pytest.mark.parametrize(
    ("platform_name", "driver_version", "is_serialised"),
    [
        (POCL_PLATFORM, "3.1+debian", True),
        (POCL_PLATFORM, "5.0", True),
        (POCL_PLATFORM, "6.0", False),
        (POCL_PLATFORM, "10.0", False),
        ("Apple", "1.2 1.0", False),
    ],
)
def test_kernels_run_one_at_a_time_only_before_pocl_6(
    platform_name, driver_version, is_serialised, monkeypatch
):
    running, concurrency = set(), []

    class FakeCommandQueue:
        def __init__(self, context, properties):
            pass

        def finish(self):
            time.sleep(0.001)
            running.discard(id(self))

    def enqueue_kernel(command_queue, *_):
        running.add(id(command_queue))
        concurrency.append(len(running))

    fake_cl = SimpleNamespace(CommandQueue=FakeCommandQueue, enqueue_nd_range_kernel=enqueue_kernel)
    monkeypatch.setattr(compat, "create_kernel", lambda *_: None)
    monkeypatch.setattr(queue, "cl", fake_cl)
    device = SimpleNamespace(
        platform=SimpleNamespace(name=platform_name), driver_version=driver_version
    )
    queues = [queue.DeviceQueue(SimpleNamespace(devices=[device]), None, False) for _ in range(4)]
    barrier = threading.Barrier(len(queues))

    def launch_kernels(device_queue):
        barrier.wait()
        for size in range(1, 6):
            device_queue.enqueue_kernel("kernel", (size,), None, [])

    with ThreadPoolExecutor(len(queues)) as pool:
        list(pool.map(launch_kernels, queues))
    assert max(concurrency) == (1 if is_serialised else len(queues))


def test_many_threads_launch_one_kernel_at_different_sizes_on_pocl():
    """Without serialisation, a launch that is larger than one in progress aborts PoCL 3.1."""
    if not any(POCL_PLATFORM in name for name in list_device_names()):
        pytest.skip("PoCL is not installed")
    run_python(f"""
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from cleanplate.cl_kernels.discovery import open_device
from cleanplate.engine.poisson import interpolate_field
device = open_device({POCL_PLATFORM!r})
def check_batch(problem_count):
    ones = np.ones((problem_count, 48, 48, 1), np.float32)
    assert np.allclose(interpolate_field(device, 3 * ones, ones, 8), 3, atol=1e-3)
with ThreadPoolExecutor(16) as pool:
    list(pool.map(check_batch, range(1, 65)))
""")
