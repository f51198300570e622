"""Failures end in the right result or a clear error, and leave what was there alone."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import file_helpers as helpers
import numpy as np
import pyopencl
import pytest
from file_helpers import (
    convert_type,
    read_directory,
    run_command,
    run_refused,
    write_frames,
    write_image,
)

import cleanplate
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.storage.cache import Cache
from cleanplate.plugin import limits, runner
from cleanplate.plugin.batch import job_spec
from cleanplate.plugin.controls import get_control_names, load_manifest
from cleanplate.plugin.media.source import open_source

REMOVE = "remove plate --matte matte"


@pytest.fixture
def expected():
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o expected")
    return read_directory("expected")


def list_cached_files():
    return sorted(Path(os.environ["CLEANPLATE_CACHE"]).rglob("*.npz"))


@pytest.mark.parametrize(
    "output",
    [
        "plate",
        "plate/p.%04d.png",
        "matte/m.####.png",
        "link",
        "hard",
        "new/../plate",
        "new/../matte/m.#.png",
    ],
)
def test_an_input_is_never_overwritten(output):
    helpers.write_png_shot()
    Path("link").symlink_to("plate")
    Path("hard").mkdir()
    Path("hard/p.1003.png").hardlink_to("plate/p.1003.png")
    assert "one of the inputs" in run_refused(f"{REMOVE} -o {output} --overwrite")


@pytest.mark.parametrize(
    "command",
    [
        "segment plate --strokes report/report.json -o out --save-job new/../report/report.json",
        "segment plate --strokes link.json -o out --save-job report/report.json",
        "segment plate --strokes report/report.json -o out --save-job hard.json",
        "segment plate --model deeplab --trained link.json -o out --save-job hard.json",
        "remove plate --strokes link.json -o out --report report",
        f"{REMOVE} -o out.png --frames 1001 --clean 1002=link.png",
        "segment plate -o out.png --frames 1001 --key 1002=link.png",
        "farm t.farm/job.json -o t.json",
        "farm t.farm/job.json -o new/../t.farm/job.json",
        "farm prompted.json -o hard.json",
        "index report -o report/index.html",
    ],
)
def test_no_other_kind_of_input_is_overwritten(command):
    helpers.write_png_shot()
    Path("report").mkdir()
    Path("report/index.html").touch()
    strokes = {"strokes": [{"frame": 1001, "kind": "add", "points": [[5, 5]]}]}
    Path("report/report.json").write_text(json.dumps(strokes))
    Path("link.json").symlink_to("report/report.json")
    Path("hard.json").hardlink_to("report/report.json")
    shutil.copy("plate/p.1002.png", "out.png")
    Path("link.png").symlink_to("out.png")
    run_command(f"{REMOVE} -o out --save-job t.farm/job.json")
    job = {"command": "segment", "plate": "plate", "strokes": "link.json", "output": "out"}
    Path("prompted.json").write_text(json.dumps(job))
    assert "one of the inputs" in run_refused(f"{command} --overwrite")


@pytest.mark.parametrize(
    ("output", "path", "stage"),
    [
        ("out", "out/p.1002.png", "Reading"),
        ("out", "out/p.1002.png", "Writing"),
        ("c.mkv", "c.mkv", "Encoding"),
    ],
)
def test_a_file_that_another_job_writes_meanwhile_is_not_replaced(output, path, stage):
    def write_other_file(current_stage, *_):
        if current_stage == stage and not Path(path).exists():
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_text("another job's")

    helpers.write_png_shot()
    document = {"command": "remove", "plate": "plate", "matte": "matte", "output": output}
    context = ExecutionContext(1, report_progress=write_other_file)
    with pytest.raises(cleanplate.CleanplateError, match="already exists"):
        runner.run_job(job_spec.parse_job_spec(document, Path.cwd()), context)
    assert Path(path).read_text() == "another job's"


def test_a_solve_that_another_job_saves_meanwhile_is_not_replaced():
    def save_other_solve(*_):
        if not Path("saved").exists():
            run_command(f"{REMOVE} -o other --solve saved --grow 3")

    helpers.write_png_shot()
    run_command(f"{REMOVE} -o out --solve saved --save-job job.json")
    context = ExecutionContext(1, report_progress=save_other_solve)
    with pytest.raises(cleanplate.CleanplateError, match="another grow"):
        runner.run_job(job_spec.read_job_file(Path("job.json")), context)
    run_command("remove plate -o again --solve saved")
    assert read_directory("again") == read_directory("other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o new/../first", "--overwrite"),
        ("-o out --report new/../site", "--overwrite"),
        ("-o out --grow 2 --solve new/../saved", "another grow"),
        ("-o out --save-job new/../saved/solve.json", "--overwrite"),
    ],
)
def test_a_path_through_a_missing_directory_finds_what_exists(options, message):
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o first --solve saved")
    Path("site").mkdir()
    Path("site/index.html").write_text("another page")
    assert message in run_refused(f"{REMOVE} {options}")


def test_the_report_on_another_output_is_replaced_only_when_asked():
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o v1/c.####.png --report report")
    assert "--overwrite" in run_refused(f"{REMOVE} -o v2 --report report")
    run_command(f"{REMOVE} -o v2 --report report --overwrite")


def test_other_files_are_replaced_only_when_asked(expected):
    Path("out").mkdir()
    Path("out/p.1003.png").write_text("an approved frame")
    assert "--overwrite" in run_refused(f"{REMOVE} -o out")
    run_command(f"{REMOVE} -o out --overwrite")
    assert read_directory("out") == expected
    assert "--overwrite" in run_refused(f"{REMOVE} -o out")


@pytest.mark.parametrize("suffix", ["png", "exr", "dpx", "tif", "jpg"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_a_truncated_frame_is_named_before_anything_is_written(suffix, kept_fraction, capfd):
    shot = helpers.create_shot()
    write_frames(f"p.%04d.{suffix}", convert_type(shot.plates, "f2" if suffix == "exr" else "u1"))
    write_frames("m.%04d.png", shot.mattes)
    last = Path(f"p.1003.{suffix}")
    last.write_bytes(last.read_bytes()[: int(last.stat().st_size * kept_fraction)])
    error = run_refused(f"remove p.####.{suffix} --matte m.####.png -o c.####.exr")
    assert last.name in error and "truncated" in error
    assert capfd.readouterr().err == ""  # no library printed anything


@pytest.mark.parametrize("suffix", ["png", "exr"])
def test_damage_anywhere_in_a_frame_gets_one_line_or_does_no_harm(suffix, capfd):
    write_image(
        f"p.{suffix}", convert_type(helpers.create_shot().truth, "f2" if suffix == "exr" else "u1")
    )
    content, random = Path(f"p.{suffix}").read_bytes(), np.random.default_rng(0)
    expected = open_source(Path(f"p.{suffix}")).read_frame(1)
    for offset in [*random.integers(0, 400, 40), *random.integers(0, len(content) - 4, 40)]:
        Path(f"x.{suffix}").write_bytes(
            content[:offset] + b"\xe9\xff\xe9\xff" + content[offset + 4 :]
        )
        try:
            pixels = open_source(Path(f"x.{suffix}")).read_frame(1)
            assert (
                helpers.has_same_bits(pixels, expected) or offset < 400
            )  # a header has no checksum
        except cleanplate.CleanplateError as error:
            assert f"x.{suffix}" in str(error) and "\n" not in str(error)
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a limit on the size of files")
@pytest.mark.parametrize(
    "options",
    [
        "-o out",
        "-o out/c.#.exr",
        "-o out/c.#.tif",
        "-o out/c.#.dpx",
        "-o out/c.mkv",
        "-o out --solve new",
    ],
)
def test_a_full_disk_leaves_no_part_of_a_file(options):
    import resource

    helpers.write_png_shot()
    run_command(f"{REMOVE} -o first --solve saved")
    solve = "" if "--solve" in options else "--solve saved"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, before[1]))
    try:
        status, _, error = helpers.call_main(f"{REMOVE} {options} {solve}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 1 and "disk" in error and error.count("\n") == 1
    assert read_directory("out") == {}
    run_command(f"{REMOVE} {options} {solve}")


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_damaged_cache_is_recomputed(expected, damage):
    assert list_cached_files()
    for path in list_cached_files():
        path.write_bytes(damage(path.read_bytes()))
    run_command(f"{REMOVE} -o out")
    assert read_directory("out") == expected


def test_a_device_that_runs_out_of_memory_names_the_remedy(monkeypatch):
    def raise_memory_error(*_, **__):
        raise pyopencl.MemoryError("create_buffer failed: MEM_OBJECT_ALLOCATION_FAILURE")

    helpers.write_png_shot()
    run_command(f"{REMOVE} -o first --grow 1")  # the device has been opened, and fails in mid-job
    monkeypatch.setattr(pyopencl, "Buffer", raise_memory_error)
    error = run_refused(f"{REMOVE} -o out")
    assert "out of memory" in error and "--device cpu" in error


def test_a_cache_deleted_in_mid_render_is_recomputed():
    shot = helpers.create_shot()
    result = cleanplate.remove(shot.plates, shot.mattes)
    last = result[2]
    shutil.rmtree(os.environ["CLEANPLATE_CACHE"])
    assert helpers.has_same_bits(result[2], last)


def test_a_cache_that_cannot_be_written_changes_nothing(expected, monkeypatch):
    monkeypatch.setenv("CLEANPLATE_CACHE", str(Path("plate/p.1001.png/cache").absolute()))
    run_command(f"{REMOVE} -o out")
    assert read_directory("out") == expected


def test_two_jobs_share_one_cache(expected, monkeypatch):
    monkeypatch.setenv("CLEANPLATE_CACHE", "fresh")
    commands = [[helpers.CLEANPLATE, *REMOVE.split(), "-o", name] for name in "ab"]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(subprocess.call, commands)) == [0, 0]
    assert read_directory("a") == read_directory("b") == expected


def test_a_saved_solve_is_json_and_plain_arrays(expected):
    run_command(f"{REMOVE} -o out --solve saved")
    assert json.loads(Path("saved/solve.json").read_text())["version"] == 1
    for path in Path("saved").glob("*.npz"):
        assert all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist())
        assert not any(array.dtype.hasobject for array in np.load(path).values())


def test_a_job_larger_than_the_cache_is_right_and_leaves_it_within_its_limit(expected, monkeypatch):
    Cache().clear_entries()  # another job's recent entries are never evicted
    monkeypatch.setenv("CLEANPLATE_CACHE_GB", "0.000001")
    run_command(f"{REMOVE} -o out")
    assert read_directory("out") == expected
    assert sum(entry.size for entry in Cache().list_entries()) <= 1000


def test_the_cache_command(expected):
    assert "of 20 GB" in run_command("cache") and list_cached_files()
    run_command("cache clear")
    assert not list_cached_files()


def change_pixels_keeping_mtime(path):
    pixels, before = helpers.read_image(path)[1], Path(path).stat()
    pixels[:2, :2] = 200
    write_image(path, pixels)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_plate_that_changes_in_mid_job_is_refused():
    helpers.write_png_shot()
    spec = job_spec.parse_job_spec(
        {"command": "remove", "plate": "plate", "matte": "matte", "output": "out"}, Path()
    )
    context = ExecutionContext(
        1,
        report_progress=lambda *step: (
            step[:2] == ("Writing", 0) and change_pixels_keeping_mtime("plate/p.1003.png")
        ),
    )
    with pytest.raises(cleanplate.CleanplateError, match="changed while"):
        runner.run_job(spec, context)
    assert "p.1003.png" not in read_directory("out")


@pytest.mark.parametrize(
    ("modify", "options", "message"),
    [
        (
            lambda: change_pixels_keeping_mtime("matte/m.1003.png"),
            "--frames 1001",
            "another matte on frame 1003",
        ),
        (
            lambda: change_pixels_keeping_mtime("plate/p.1003.png"),
            "--frames 1001",
            "another plate on frame 1003",
        ),
        (str, "--grow 2", "another grow"),
        (str, "--invert", "another invert"),
        (str, "--keep matte", "other mattes"),
        (str, "--clean 1001=plate/p.1002.png", "other clean plates"),
        (str, "--range 1001-1002", "frames 1001-1003"),
        (lambda: Path("saved/solve.json").write_text("{"), "", "damaged"),
        (lambda: Path("saved/solve.json").write_text('{"version": 2}'), "", "newer"),
        (
            lambda: shutil.copy("saved/frame-000001.npz", "saved/frame-000000.npz"),
            "--frames 1001",
            "missing or damaged",
        ),
        (Path("saved/frame-000000.npz").unlink, "--frames 1001", "missing or damaged"),
    ],
)
def test_a_saved_solve_never_hides_a_change(modify, options, message):
    helpers.write_png_shot()
    run_command(f"{REMOVE} -o first --solve saved")
    modify()
    assert message in run_refused(f"{REMOVE} -o out --solve saved {options}")


def test_a_saved_solve_is_rendered_on_the_layer_that_it_was_made_from():
    left, right = helpers.create_shot(), helpers.create_shot(seed=1)
    names = ["R", "G", "B", "right.R", "right.G", "right.B"]
    write_frames("plate/p.%04d.exr", np.concatenate([left.plates, right.plates], 3), names=names)
    write_frames("matte/m.%04d.png", left.mattes)
    run_command(f"{REMOVE} --layer right -o expected --solve saved")
    run_command("remove plate -o out --solve saved")
    assert read_directory("out") == read_directory("expected")
    assert "give --layer right" in run_refused(f"{REMOVE} -o other --solve saved")
    run_command(f"{REMOVE} -o left --solve left.solve")
    assert "another layer" in run_refused("remove plate --layer right -o other --solve left.solve")


def test_a_solve_that_predates_a_control_renders_with_the_same_command(expected, monkeypatch):
    run_command(f"{REMOVE} -o out --solve saved")
    control = {"name": "added", "label": "", "nodes": ["remove"], "affects": "solve", "help": ""}
    control |= {"type": "frames", "default": None}
    monkeypatch.setitem(load_manifest(), "controls", [*load_manifest()["controls"], control])
    get_control_names.cache_clear()
    try:
        assert "Nothing is left" in run_command(f"{REMOVE} -o out --solve saved")
        run_command(f"{REMOVE} -o again --solve saved")
        assert "another added" in run_refused(f"{REMOVE} -o other --solve saved --added 1002")
    finally:
        get_control_names.cache_clear()
    assert read_directory("again") == expected


def test_a_saved_solve_survives_a_move_and_takes_render_controls(expected):
    run_command(f"{REMOVE} -o first --solve saved")
    shutil.copytree("plate", "copy", copy_function=shutil.copyfile)
    Path("saved").rename("moved")
    Cache().clear_entries()
    run_command("remove copy --matte matte -o out --solve moved --threads 1")
    run_command("remove copy -o bare --solve moved")
    run_command("remove copy -o views --solve moved --view matte --grain 0")
    assert read_directory("out") == read_directory("bare") == expected
    assert not list_cached_files()


def test_limits_are_refused_before_a_pixel_is_read():
    write_image("wide.png", np.zeros((1, limits.MAX_SIDE_PIXELS + 1), "u1"))
    assert "over the limit" in run_refused("remove wide.png --matte wide.png -o c.png")
    write_image("p.1.exr", np.zeros((4, 4), "f2"), origin=(10**6, 0))
    assert "overscan" in run_refused("remove p.1.exr --matte p.1.exr -o c.exr")
    for frame in 1, 10**9:
        write_image(f"long.{frame}.png", np.zeros((4, 4), "u1"))
    assert "over the limit" in run_refused("remove long.#.png --matte wide.png -o c.#.png")
    helpers.write_png_shot()
    assert "frames" in run_refused(f"{REMOVE} -o out --frames 1-9999999999")
    stroke = {"frame": 1001, "kind": "add", "points": [[5, 5]]}
    strokes = [stroke | {"object": f"o{n}"} for n in range(limits.MAX_OBJECT_COUNT + 1)]
    Path("strokes.json").write_text(json.dumps({"version": 1, "strokes": strokes}))
    assert "101 objects" in run_refused("segment plate --strokes strokes.json -o out")
