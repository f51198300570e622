"""The report's measures against known faults, and its pages in a real browser."""

import json
import shutil
from pathlib import Path

import cv2
import file_helpers
import numpy as np
import pytest
from file_helpers import convert_type, run_command, run_refused
from movie_helpers import MOVIES, write_movie
from playwright.sync_api import sync_playwright

import cleanplate
from cleanplate.plugin.report import measures
from cleanplate.plugin.report.ranking import write_index
from cleanplate.plugin.report.summary import encode_json, read_summary

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
MARKUP = "<img src=x onerror=document.title=1> <!--<script> é#%20"


def load_report_json(directory="report"):
    return json.loads(Path(directory, "report.json").read_text())


@pytest.mark.parametrize("seed", range(3))
def test_measures_find_a_seam_and_wrong_grain(seed):
    image = file_helpers.create_shot(1, size=(160, 120), seed=seed).truth * 0.3
    grain = np.random.default_rng(seed).normal(0, 0.02, image.shape).astype("f")
    hole = cv2.circle(np.zeros((120, 160), "u1"), (80, 60), 30, 1, -1)
    inside = hole[..., None]
    assert measures.compute_seam_ratio(image + grain, hole) == pytest.approx(1, abs=0.2)
    assert (
        measures.compute_seam_ratio(image + grain + np.float32(0.05) * inside, hole)
        > measures.PARAMETERS.seam_limit
    )
    for grain_gain in 0.5, 1, 2:
        ratio = measures.compute_grain_ratio(
            image + grain * np.where(inside, np.float32(grain_gain), 1), hole
        )
        assert ratio == pytest.approx(grain_gain, rel=0.15)


def test_the_report_measures_the_files_on_disk():
    shot = file_helpers.write_png_shot()
    run_command(
        "remove plate --matte matte -o out --solve saved --report report --save-job job.json"
    )
    run_command("run job.json")
    assert load_report_json()["outside"] == 0 and not any(
        frame["look"] for frame in load_report_json()["frames"]
    )
    assert "Measuring" not in run_command("run job.json --step report")
    image = file_helpers.read_image("out/p.1002.png")[1]
    image[shot.mattes[1]] += 60
    image[0, :7, 0] ^= 1
    file_helpers.write_image("out/p.1002.png", image)
    run_command("run job.json --step report")
    first, second, _ = load_report_json()["frames"]
    assert (first["outside"], second["outside"], first["look"]) == (0, 7, [])
    assert {"seam", "pixels changed outside the matte"} <= set(second["look"])


def test_a_change_in_an_exr_is_found_although_equal_chunks_are_not_decoded():
    shot = file_helpers.write_png_shot()
    file_helpers.write_frames("p.%d.exr", convert_type(shot.plates, "f2"))
    run_command(
        "remove p.#.exr --matte matte -o o.#.exr --solve s --report report --save-job j.json"
    )
    assert run_command("run j.json").endswith("No frame is doubtful\n")
    image = file_helpers.read_image("o.1002.exr")[1]
    image[-1, :3] += 0.01
    file_helpers.write_image("o.1002.exr", image)
    last_line = run_command("run j.json --step report").splitlines()[-1]
    assert last_line == "Doubtful: pixels changed outside the matte on frame 1002"
    assert [frame["outside"] for frame in load_report_json()["frames"]] == [0, 3, 0]


def test_pixels_that_no_frame_shows_count_as_inpainted():
    shot = file_helpers.create_shot()
    file_helpers.write_frames("p.%d.png", convert_type(shot.plates[[1, 1, 1]], "u1"))
    file_helpers.write_image("logo.png", convert_type(shot.mattes[1], "u1"))
    output = run_command("remove p.#.png --matte logo.png -o plain")
    assert output.splitlines()[-1] == "Doubtful: inpainted area on frames 1001-1003"
    run_command("remove p.#.png --matte logo.png -o first --solve saved")
    output = run_command("remove p.#.png -o again --solve saved --frames 1002")
    assert output.splitlines()[-1] == "Doubtful: inpainted area on frame 1002"
    clean = cleanplate.remove(shot.plates[[1, 1, 1]], shot.mattes[1])
    assert clean[1:].find_doubts() == {1: ["invented area"], 2: ["invented area"]}
    run_command("remove p.#.png --matte logo.png -o out --report report")
    frame = load_report_json()["frames"][1]
    assert frame["invented"] == pytest.approx(100 * shot.mattes[1].mean())
    assert tuple(frame["regions"]["invented area"]) == cv2.boundingRect(shot.mattes[1].view("B"))
    assert "invented area" in frame["look"] and load_report_json()["paint"] in (1001, 1002, 1003)


@pytest.mark.parametrize(
    ("plate", "output", "changes"),
    [
        ("p.mp4", "c.mp4", False),
        ("p.mp4", "c.#.png", False),
        ("plate", "c.#.exr", False),
        ("plate", "c.mov", False),
        ("p.mp4", "c.mp4 --codec h264", True),
    ],
)
def test_only_a_lossy_codec_changes_pixels_outside(plate, output, changes):
    write_movie("p.mp4", file_helpers.write_png_shot().plates, *MOVIES["h264"][1:])
    run_command(f"remove {plate} --matte matte --report report -o {output}")
    assert (load_report_json()["outside"] > 0) == changes


def test_colour_multiplied_by_a_matte_in_alpha_is_counted():
    shot = file_helpers.create_shot()
    plates = np.concatenate([shot.plates, shot.mattes[..., None]], axis=3)
    file_helpers.write_frames(
        "plate/p.%d.png", convert_type(plates, "u1"), **{"oiio:UnassociatedAlpha": 1}
    )
    run_command(
        "remove plate --matte plate -o o.#.exr --solve saved --report report --save-job job.json"
    )
    run_command("run job.json")
    assert load_report_json()["outside"] == 0
    file_helpers.write_image(
        "o.1002.exr", np.zeros((64, 96, 4), np.float16)
    )  # colour times the matte
    run_command("run job.json --step report")
    expected = [0, np.count_nonzero(~shot.mattes[1]), 0]
    assert [frame["outside"] for frame in load_report_json()["frames"]] == expected


def test_values_that_the_output_clips_are_counted():
    shot = file_helpers.write_png_shot()
    plates = convert_type(shot.plates, "f2")
    plates[:, 0, :5], plates[:, 1, :2] = 1.05, -0.02
    file_helpers.write_frames("p.%d.exr", plates)
    run_command("remove p.#.exr --matte matte -o o.#.tif --depth 16 --report report")
    assert [frame["outside"] for frame in load_report_json()["frames"]] == [7, 7, 7]


def test_the_stored_keys_are_those_of_release_0_1_0():
    directory = Path(__file__).parents[2] / "stored" / "v1" / "report"
    assert json.loads(encode_json(read_summary(directory))) == load_report_json(directory)


def test_the_index_names_an_invalid_or_newer_report():
    for name, text in {"newer": '{"version": 2}', "invalid": '{"version": 1, "doubt": []}'}.items():
        Path(name).mkdir()
        Path(name, "report.json").write_text(text)
    newer, invalid = write_index([Path("newer"), Path("invalid")], Path("index.html"), False)
    assert "newer Cleanplate" in newer and "no complete report" in invalid


def test_a_foreign_page_is_not_replaced():
    file_helpers.write_png_shot()
    Path("index.html").write_text("the show's wiki")
    assert "--overwrite" in run_refused("remove plate --matte matte -o out --report .")
    assert "--overwrite" in run_refused("index plate -o index.html")


@pytest.mark.skipif(BROWSER is None, reason="it needs Chromium or Chrome")
def test_the_pages_in_a_browser():
    file_helpers.write_png_shot()
    run_command("remove plate --matte matte --report good -o out")
    run_command(
        "remove plate --matte matte --codec jpeg:60 -o",
        f"{MARKUP[:-5]}.####.jpg",
        "--report",
        MARKUP,
    )
    run_command("index good", MARKUP, "-o", "shots.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page, page_errors = browser.new_page(), []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("requestfailed", lambda request: page_errors.append(request.url))
        page.on("request", lambda r: r.url.startswith("file:") or page_errors.append(r.url))

        def read_brightness(x, y):
            """Return what the screen shows at a pixel of the plate."""
            data = np.frombuffer(page.locator("canvas").screenshot(), "u1")
            screenshot = cv2.imdecode(data, cv2.IMREAD_GRAYSCALE)
            return screenshot[len(screenshot) * y // 64, screenshot.shape[1] * x // 96]

        page.goto(Path("shots.html").absolute().as_uri())
        assert page.locator("tbody a").all_inner_texts() == [MARKUP, "good"]
        page.locator("tbody a").first.click()
        page.wait_for_selector("canvas[data-frame='1001']")
        assert page.title() == page.inner_text("h1") == f"{MARKUP[:-5]}.####.jpg"
        assert int(page.inner_text("#outside")) == load_report_json(MARKUP)["outside"] > 0
        assert page.inner_text("#review").startswith("1001-1003 pixels changed outside")

        page.goto(Path("good/index.html").absolute().as_uri())
        assert page.inner_text("#outside") == "0"
        page.fill("#scrub", "2")
        page.wait_for_selector("canvas[data-frame='1003']")
        assert read_brightness(79, 27) < 190  # right of the wipe the square is gone
        box = page.locator("canvas").bounding_box()
        page.mouse.click(box["x"] + 0.98 * box["width"], box["y"] + 9)
        assert read_brightness(79, 27) > 240 and read_brightness(15, 27) < 190
        page.click("#seam", position={"x": 2, "y": 9})
        page.wait_for_selector("canvas[data-frame='1001']")
        assert read_brightness(15, 27) > 240
        assert (
            page.inner_text("#seam-now") == f"{load_report_json('good')['frames'][0]['seam']:.2f}"
        )
        page.keyboard.press("ArrowRight")
        page.wait_for_selector("canvas[data-frame='1002']")
        page.keyboard.press("ArrowLeft")
        page.wait_for_selector("canvas[data-frame='1001']")
        page.fill("#wipe", "0")
        unmarked = read_brightness(15, 27)
        page.keyboard.press("m")
        assert read_brightness(15, 27) > unmarked + 15
        page.fill("#wipe", "100")
        assert read_brightness(48, 32) < 190
        page.fill("#zoom", "3")  # it centres on the hole
        assert read_brightness(48, 32) > 240
        for plot in "invented", "seam", "grain":
            assert page.get_attribute(f"#{plot} .curve", "d").count("L") == 2
        page.click("#play")
        page.wait_for_selector("canvas[data-frame='1003']")
        browser.close()
    assert not page_errors
