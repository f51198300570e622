"""Aborts, crashes, threads and invalid input: each gives a message, and leaks no resource."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import ofx_shots as shots
import pytest
from ofx_host import ActionFailedError, Footage, list_worker_pids

import cleanplate


def add_remove_node(host, **values):
    inputs = {"Source": Footage(shots.make_plates()), "Matte": Footage(shots.make_mattes())}
    return host.add_node("Remove", inputs, **values)


def compute_expected():
    return cleanplate.remove(shots.make_plates(), shots.make_mattes())


@pytest.mark.usefixtures("warm_cache")
def test_invalid_input_fails_the_render_with_a_suggested_fix(open_host):
    node = open_host(persistent_messages="blocks").add_node("Remove")
    with pytest.raises(ActionFailedError, match="connect one to Source"):
        node.render_frame(1001)
    for alpha in [], [np.ones_like(shots.make_disc(0))], [np.zeros_like(shots.make_disc(0))]:
        node.connect_input(
            "Source", Footage([np.dstack([plate, *alpha]) for plate in shots.make_plates()])
        )
        with pytest.raises(ActionFailedError, match="no matte: connect one to Matte"):
            node.render_frame(1001)
    node.connect_input("Matte", Footage([shots.make_disc(0) * 0]))
    with pytest.raises(ActionFailedError, match="empty"):
        node.render_frame(1001)
    node.connect_input("Matte", Footage(shots.make_mattes()))
    for name, invalid_value in {
        "cuts": "%s%n",
        "range": "1-2",
        "solve": "here",
        "device": "abacus",
    }.items():
        node.set_values(**{name: invalid_value})
        with pytest.raises(ActionFailedError, match=invalid_value):
            node.render_frame(1001)
        node.set_values(**{name: ""})
    node.set_values(range="1001-1002,1005")
    with pytest.raises(ActionFailedError, match="gap at frame 1003"):
        node.render_frame(1001)
    node.set_values(range="")
    node.render_frame(1001)
    assert not node.has_persistent_message


@pytest.mark.usefixtures("warm_cache")
def test_a_dead_worker_fails_one_frame(open_host):
    def count_resources():
        links = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
        mapped = Path("/proc/self/maps").read_text().count("memfd:cleanplate")
        return mapped, sum("pipe:" in link for link in links)

    before = count_resources()
    node = add_remove_node(open_host(persistent_messages="blocks"))
    plate = node.clips["Source"].source
    plate.before_fetch = lambda: [os.kill(worker, signal.SIGKILL) for worker in list_worker_pids()]
    with pytest.raises(ActionFailedError, match="worker died: render again"):
        node.render_frame(1002)
    plate.before_fetch = lambda: None
    shots.assert_same_rgb([node.render_frame(1002)], [compute_expected()[1]])

    [worker] = list_worker_pids()
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    shots.assert_same_rgb(
        [node.render_frame(1003)], [compute_expected()[2]]
    )  # an idle worker is restarted silently
    node.destroy_instance()
    assert count_resources() == before


def test_a_missing_or_outdated_install_is_reported(open_host, monkeypatch, tmp_path):
    monkeypatch.setenv("CLEANPLATE_PYTHON", str(tmp_path / "python"))
    node = add_remove_node(open_host())
    with pytest.raises(ActionFailedError, match=f"cannot start.*install-ofx.*{tmp_path}"):
        node.render_frame(1001)
    (tmp_path / "python").write_text(
        f'#!/bin/sh\nshift 4\nexec "{sys.executable}" -I -m cleanplate.plugin.ofx older "$@"\n'
    )
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(ActionFailedError, match=r"another version.*install-ofx"):
        node.render_frame(1001)


UNLIMITED_FILES_PYTHON = """#!{python} -I
import os, runpy, sys

os.sysconf = lambda name, sysconf=os.sysconf: 2**63 - 1 if name == "SC_OPEN_MAX" else sysconf(name)
del sys.argv[1:4]
runpy.run_module("cleanplate.plugin.ofx", run_name="__main__")
"""


def test_the_worker_closes_leaked_descriptors_under_no_file_limit(open_host, monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text(UNLIMITED_FILES_PYTHON.format(python=sys.executable))
    python.chmod(0o755)
    monkeypatch.setenv("CLEANPLATE_PYTHON", str(python))
    node = add_remove_node(open_host(), range="1001")
    with (tmp_path / "leaked").open("w") as leaked_file:
        os.set_inheritable(leaked_file.fileno(), True)
        shots.assert_same_rgb([node.render_frame(1002)], [shots.make_plates()[1]])
    [pid] = list_worker_pids()
    assert tmp_path / "leaked" not in [
        link.readlink() for link in Path(f"/proc/{pid}/fd").iterdir()
    ]


@pytest.mark.parametrize("is_hung", [False, True], ids=["a worker that solves", "one that hangs"])
def test_an_abort_is_honoured_within_a_second(open_host, is_hung):
    node, abort_times = add_remove_node(open_host()), []
    plate = node.clips["Source"].source

    def abort_render():
        abort_times.append(time.monotonic())
        node.is_aborted = True

    def schedule_abort():
        if len(plate.fetch_log) == 4:
            for worker in list_worker_pids() * is_hung:
                os.kill(worker, signal.SIGSTOP)
            threading.Timer(0.02, abort_render).start()

    plate.before_fetch = schedule_abort
    with pytest.raises(ActionFailedError):
        node.render_frame(1002)
    assert time.monotonic() - abort_times[0] < 1
    assert not node.messages
    node.is_aborted, plate.before_fetch = False, lambda: None
    shots.assert_same_rgb([node.render_frame(1002)], [compute_expected()[1]])


def test_analyse_shows_progress_and_cancels_the_segment_upstream(open_host):
    host, plate = open_host(), Footage(shots.make_plates(40))
    segment = host.add_node("Segment", {"Source": plate}, strokes=shots.make_strokes_json())
    remove = host.add_node("Remove", {"Source": plate, "Matte": segment})

    def cancel_while_tracking():
        with pytest.raises(
            ActionFailedError
        ):  # a host that renders while its bar is up must not hang
            segment.render_frame(1001)
        return len(plate.fetch_log) > 40

    remove.on_progress = cancel_while_tracking
    remove.press_button("analyse")
    assert not remove.messages and not segment.messages and not remove.undo_stack
    assert remove.progress_bar_count == 0

    remove.on_progress, remove.progress = lambda: False, []
    remove.connect_input("Source", Footage(shots.make_plates()))
    remove.connect_input("Matte", Footage(shots.make_mattes()))
    remove.press_button("analyse")
    assert remove.progress == sorted(remove.progress) and remove.progress[-1] > 0
    fetch_log = remove.clips["Matte"].source.fetch_log
    fetch_log.clear()
    remove.render_frame(1001, viewer=True)
    assert len(fetch_log) <= 5


@pytest.mark.usefixtures("warm_cache")
def test_overlapping_renders_of_several_nodes_agree(open_host):
    host, plates = open_host(sequence_per_frame=True), shots.make_plates()
    plate = Footage(plates)
    segment = host.add_node("Segment", {"Source": plate}, strokes=shots.make_strokes_json())
    first, second = (
        host.add_node("Remove", {"Source": plate, "Matte": segment}, grow=2.0) for _ in "12"
    )
    requests = [(node, index) for index in (3, 0, 4, 1, 2) for node in (first, segment, second)]
    with ThreadPoolExecutor(6) as pool:
        renders = [pool.submit(node.render_frame, 1001 + index) for node, index in requests]
        while not all(render.done() for render in renders):
            assert len(segment.get_overlay_lines()) == 1  # the overlay stays responsive
            time.sleep(0.05)
    mattes = list(cleanplate.segment(plates, shots.make_strokes_json(), first_frame=1001))
    clean = cleanplate.remove(plates, mattes, grow=2)
    for (node, index), render in zip(requests, renders, strict=True):
        shots.assert_same_rgb(
            [render.result()], [plates[index] if node is segment else clean[index]]
        )
    assert len(list_worker_pids()) == 3


KILLED_HOST = """
import os, signal, sys
import ofx_shots as shots
from ofx_host import Footage, Host, list_worker_pids

plate = Footage(shots.make_plates())
matte = Footage(shots.make_mattes())
node = Host(sys.argv[1]).add_node("Remove", {"Source": plate, "Matte": matte})
node.render_frame(1001)
[worker] = list_worker_pids()
print(worker, *(os.readlink(f.path) for f in os.scandir(f"/proc/{worker}/fd")), flush=True)
plate.before_fetch = lambda: os.kill(os.getpid(), signal.SIGKILL)
node.render_frame(1001)
"""


@pytest.mark.usefixtures("open_host")
def test_nothing_outlives_a_host_that_is_killed(bundle, tmp_path):
    (tmp_path / "file").touch()  # a cache that cannot be created, to force the temporary fallback
    (tmp_path / "temporary").mkdir()
    environment = {
        "TMPDIR": tmp_path / "temporary",
        "CLEANPLATE_CACHE": tmp_path / "file" / "cache",
    }
    host = subprocess.run(  # which returns only once the worker has closed its stdout too
        [sys.executable, "-c", KILLED_HOST, bundle],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        timeout=60,
    )
    assert host.returncode == -signal.SIGKILL
    assert "memfd:cleanplate" in host.stdout and "socket:" not in host.stdout
    assert not list((tmp_path / "temporary").iterdir())
