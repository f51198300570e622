"""Steps, chunks and the template, which the real `openjd` command runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import av
import file_helpers as helpers
import pytest
from file_helpers import CLEANPLATE, read_directory, run_command, run_refused
from movie_helpers import MOVIES, read_audio, write_movie
from openjd.model import IntRangeExpr

from cleanplate import directories
from cleanplate.engine.remove import chunks
from cleanplate.engine.remove.pipeline import Pipeline
from cleanplate.engine.storage.cache import Cache
from cleanplate.plugin.farm import template

REMOVE = "remove plate --matte matte"
OPENJD = shutil.which("openjd", path=helpers.SCRIPTS)
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals")


def run_process(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, **settings)


def get_mtimes(directory):
    return {path.name: path.stat().st_mtime_ns for path in Path(directory).glob("[!.]*")}


def test_chunks_in_any_order_at_once_or_retried_equal_one_run():
    helpers.write_png_shot(6)
    run_command(f"{REMOVE} -o whole")
    run_command(f"{REMOVE} -o out --solve saved --save-job job.json")
    assert "run the solve step" in run_refused("run job.json --step render --frames 1001")
    run_command("run job.json --step solve")
    assert not Path("out").exists()
    Cache().clear_entries()
    command = CLEANPLATE, "run", "job.json", "--step", "render", "--frames"
    chunks = "1004-1006", "1001-1003", "1004-1006"
    with ThreadPoolExecutor() as pool:
        result = list(pool.map(lambda chunk: run_process(*command, chunk), chunks))
    assert [(each.returncode, each.stderr) for each in result] == [(0, "")] * 3
    assert read_directory("out") == read_directory("whole")
    assert not Cache().list_entries()
    before = get_mtimes("out")
    Path("out/p.1002.png").unlink()
    assert "Wrote 1 frame" in run_command("run job.json --step render")
    assert {name for name, time in get_mtimes("out").items() if time != before[name]} == {
        "p.1002.png"
    }


def test_the_template_spreads_a_long_solve_and_its_parts_leave_nothing_to_solve(monkeypatch):
    lengths = {"max_unsplit_frames": 4, "chunk_frames": 3, "fade_frames": 1}
    monkeypatch.setattr(chunks, "PARAMETERS", replace(chunks.PARAMETERS, **lengths))
    monkeypatch.setattr(template, "PREPARED_FRAME_COUNT", 4)
    helpers.write_png_shot(7)
    run_command(f"{REMOVE} -o whole")
    monkeypatch.delenv("CLEANPLATE_CACHE")
    monkeypatch.setattr(directories, "get_user_cache_directory", lambda: Path("user").absolute())
    run_command(f"{REMOVE} -o out --save-job job.json")
    run_command("farm job.json -o farm.json")
    assert run_process(OPENJD, "check", "farm.json").returncode == 0
    steps = json.loads(Path("farm.json").read_text())["steps"]
    assert [step["name"] for step in steps[:3]] == ["job prepare", "job parts", "job solve"]
    assert "not in the shot" in run_refused("run farm.farm/job.json --step prepare --frames 9")
    run_command("run farm.farm/job.json --step prepare")
    for frames in steps[1]["parameterSpace"]["taskParameterDefinitions"][0]["range"][::-1]:
        run_command(f"run farm.farm/job.json --step prepare --frames {frames}")
    monkeypatch.delattr(Pipeline, "analyse_span")
    run_command("run farm.farm/job.json --step solve")
    run_command("run farm.farm/job.json --step render")
    assert read_directory("out") == read_directory("whole")


def test_a_chunk_starts_no_device_and_no_model():
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o first --solve saved")
    code = "import sys; from cleanplate.plugin.cli import main; main(); print(*sys.modules)"
    arguments = f"{REMOVE} -o out --solve saved".split()
    loaded = set(run_process(sys.executable, "-c", code, *arguments).stdout.split())
    assert "OpenImageIO" in loaded and len(read_directory("out")) == 3
    assert not loaded & {"pyopencl", "onnxruntime", "av", "scipy", "tqdm"}


@pytest.mark.parametrize("frames", ["1001-1006:2", "1005-1001:-4", "1001,1003-1004"])
def test_each_system_s_ranges_keep_their_meaning(frames):
    helpers.write_png_shot(6)
    run_command(f"{REMOVE} -o out --solve saved --save-job job.json")
    run_command(f"run job.json --openjd-frames {frames}")
    assert sorted(get_mtimes("out")) == sorted(f"p.{n}.png" for n in IntRangeExpr.from_str(frames))
    run_command("run job.json --frames 1001-1006:2")  # to fileseq that is every frame, staggered
    assert len(get_mtimes("out")) == 6


def test_progress_is_in_the_form_that_farms_parse():
    helpers.write_png_shot()
    lines = run_command(f"{REMOVE} -o a --progress openjd").splitlines()
    percentages = [float(line[17:]) for line in lines if line.startswith("openjd_progress: ")]
    assert percentages == sorted(percentages) and percentages[0] < 100 == percentages[-1]
    assert "Progress: 100% (Writing 3/3)" in run_command(f"{REMOVE} -o b")
    _, out, _ = helpers.call_main(
        "remove --matte matte -o c --progress openjd", "no\nopenjd_env: A=1"
    )
    assert out.startswith("openjd_fail: no file matches") and out.count("\n") == 1


@posix
def test_one_thread_means_one_core():
    helpers.write_png_shot(6, size=(960, 540))
    before, start = os.times(), time.perf_counter()
    command = CLEANPLATE, *f"{REMOVE} -o out --threads 1 --grow 60".split()
    assert run_process(*command).returncode == 0
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    assert cpu_seconds < 1.1 * (time.perf_counter() - start)


@posix
@pytest.mark.parametrize("number", [15, 9], ids=["SIGTERM", "SIGKILL"])
def test_a_stopped_job_resumes_without_redoing_its_frames(number):
    helpers.write_png_shot(40, size=(640, 360))
    command = CLEANPLATE, *f"{REMOVE} -o out --threads 1 --quality draft".split()
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while len(get_mtimes("out")) < 2 and process.poll() is None:
        time.sleep(0.001)
    process.send_signal(number)
    error = process.communicate()[1]
    if number == signal.SIGTERM:
        assert process.returncode == 143 and "resume" in error
        assert read_directory("out").keys() == get_mtimes("out").keys()
    before = get_mtimes("out")
    assert len(before) < 40
    assert f"Wrote {40 - len(before)} frames" in run_command(*command[1:])
    assert before.items() <= get_mtimes("out").items()
    run_command(f"{REMOVE} -o whole --quality draft")
    assert read_directory("out") == read_directory("whole")


def test_openjd_runs_sequences_and_movies_past_a_bad_shot():
    shot = helpers.write_png_shot(4)
    write_movie("p.mp4", shot.plates, *MOVIES["h264"][1:])
    shutil.copytree("plate", "truncated")
    Path("truncated/p.1003.png").write_bytes(Path("plate/p.1003.png").read_bytes()[:500])
    special_name = "{{Param.Work}} $(touch x) 'é'"
    run_command("remove truncated --matte matte -o lost --save-job bad.json")
    run_command(
        f"{REMOVE} --frames 1001-1004x3 --report report -o",
        f"{special_name}/c.####.png",
        "--save-job",
        f"{special_name}.json",
    )
    run_command("remove p.mp4 --matte matte -o c.mp4 --save-job movie.json")
    run_command(
        "farm --chunk 2 bad.json",
        f"{special_name}.json",
        "movie.json",
        "-o",
        f"{special_name} farm/t.json",
    )
    result = run_process(OPENJD, "run", f"{special_name} farm/t.json")
    assert result.returncode == 1 and "p.1003.png, which may be truncated" in result.stdout, (
        result.stdout
    )
    run_command(f"{REMOVE} --frames 1001,1004 -o whole/c.####.png")
    run_command("remove p.mp4 --matte matte -o whole.mp4")
    assert read_directory(special_name) == read_directory("whole")
    images = [
        [f.to_ndarray().tobytes() for f in av.open(n).decode(video=0)]
        for n in ("c.mp4", "whole.mp4")
    ]
    assert images[0] == images[1] and read_audio("c.mp4") == read_audio("p.mp4")
    assert Path("report/index.html").exists() and not Path("lost").exists()
    assert "truncated" in Path(f"{special_name} farm/t.farm/index.html").read_text()


def test_forty_shots_make_independent_chains_and_bad_ones_are_left_out():
    helpers.write_png_shot()
    jobs = [f"sh{number}/job.json" for number in range(40)]
    for job in jobs:
        run_command(f"{REMOVE} -o {Path(job).parent}/out --save-job {job}")
    run_command("remove gone --matte matte -o out --save-job gone.json")
    status, _, errors = helpers.call_main("farm -o t.json --chunk 2 gone.json", *jobs, jobs[0])
    assert status == 1 and "no file matches" in errors and "writes" in errors
    assert run_process(OPENJD, "check", "t.json").returncode == 0
    *steps, closing = json.loads(Path("t.json").read_text())["steps"]
    assert len(steps) == 80 and len(closing["dependencies"]) == 40
    for solve, render in zip(steps[::2], steps[1::2], strict=True):
        assert "dependencies" not in solve
        assert render["dependencies"] == [{"dependsOn": solve["name"]}]
        assert render["parameterSpace"]["taskParameterDefinitions"][0]["range"] == [
            "1001-1002",
            "1003",
        ]
    assert "--overwrite" in run_refused("farm -o t.json", jobs[0])


def test_only_an_error_in_the_shot_is_deferred_and_fixing_it_clears_it():
    helpers.write_png_shot()
    frame = Path("plate/p.1003.png").read_bytes()
    Path("plate/p.1003.png").write_bytes(b"")
    run_command(f"{REMOVE} -o out --solve saved --save-job job.json")
    assert helpers.call_main("run job.json --step solve --on-error fail")[0] == 1
    assert "FAILED" in run_command("run job.json --step solve --on-error defer")
    assert "p.1003.png" in helpers.call_main("index job.json -o index.html")[2]
    Path("plate/p.1003.png").write_bytes(frame)
    assert (
        helpers.call_main("run job.json --step solve --on-error defer --device no-such-card")[0]
        == 1
    )
    run_command("run job.json --step solve --on-error defer")
    run_command("index job.json -o index.html")


def test_a_missing_input_after_the_solve_fails_the_task_and_its_retry_runs():
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o out --solve saved --save-job job.json")
    command = "run job.json --on-error defer --step"
    run_command(f"{command} solve")
    Path("plate").rename("unmounted")
    assert "no file matches" in run_refused(f"{command} render --frames 1001")
    assert "no file matches" in run_refused(f"{command} solve")
    Path("unmounted").rename("plate")
    run_command(f"{command} render --frames 1001")
    run_command(f"{command} render --frames 1002-1003")
    assert len(read_directory("out")) == 3
    run_command("index job.json -o index.html")


def test_the_solve_step_deletes_only_its_own_unfinished_work(monkeypatch):
    helpers.write_png_shot()
    monkeypatch.delenv("CLEANPLATE_CACHE")
    Path("saved/unfinished").mkdir(parents=True)
    Path("saved/unfinished/notes.txt").write_text("mine")
    run_command(f"{REMOVE} -o out --solve saved --save-job job.json")
    run_command("run job.json --step solve")
    assert read_directory("saved/unfinished") == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("-o c.mkv", "-o new/../c.mkv", "writes"),
        ("-o a --report r", "-o b --report link/r", "writes"),
        ("-o a --solve s", "-o b --solve link/s", "writes"),
        ("-o copy", "-o b --keep copy", "writes"),
        ("-o a --keep copy", "-o link/copy", "reads"),
        ("-o a", "-o b --report t.farm", "writes"),
    ],
)
def test_a_template_leaves_out_a_job_that_conflicts_with_another(first, second, message):
    helpers.write_png_shot()
    shutil.copytree("plate", "copy")
    Path("link").symlink_to(".")
    run_command(f"{REMOVE} {first} --save-job first.json")
    run_command(f"{REMOVE} {second} --save-job second.json")
    status, _, error = helpers.call_main("farm first.json second.json -o t.json --overwrite")
    assert status == 1 and "left out second.json" in error and message in error
    assert list(read_directory("t.farm")) == ["first.json"]


READ_ONLY_SCRIPT = """
for path in "$@"; do mount --bind "$path" "$path" && mount -o remount,bind,ro "$path"; done
! touch "$HOME/x" 2>/dev/null && ! touch "$1/x" 2>/dev/null &&
exec "$CLEANPLATE" remove plate --box 1001=5,17,20,20 -o sealed --quality draft --range 1001
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux namespaces")
def test_a_read_only_install_with_no_network_and_no_writable_home():
    unshare = "unshare", "--map-root-user", "--mount", "--net"
    if not shutil.which("unshare") or run_process(*unshare, "true").returncode:
        pytest.skip("this machine allows no namespaces")
    helpers.write_png_shot()
    run_command("setup")
    Path("home").mkdir()
    home = str(Path("home").absolute())
    environment = {"PATH": os.environ["PATH"], "HOME": home, "CLEANPLATE": CLEANPLATE}
    environment["CLEANPLATE_DATA"] = str(directories.get_data_directory())
    result = run_process(
        *unshare, "sh", "-c", READ_ONLY_SCRIPT, "-", sys.prefix, home, env=environment
    )
    assert (result.returncode, result.stderr) == (0, "")
    run_command("remove plate --box 1001=5,17,20,20 -o open --quality draft --range 1001")
    assert read_directory("sealed") == read_directory("open") != {}
