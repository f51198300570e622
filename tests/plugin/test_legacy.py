"""A solve that release 0.1.0 saved is compared with its inputs as that release read them."""

import json
from pathlib import Path

import numpy as np
import pytest
from file_helpers import (
    convert_type,
    read_directory,
    run_command,
    run_refused,
    write_frames,
    write_image,
    write_png_shot,
)

import cleanplate
from cleanplate.engine.image.arrays import convert_to_float
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.solve import Solve
from cleanplate.plugin.legacy import adapt_drawing
from cleanplate.plugin.strokes import parse_strokes

LEGACY_SOLVE = Path(__file__).parents[1] / "stored" / "v1" / "segment.solve"


def convert_to_legacy(directory, mattes, clean_image):
    """Rewrite a solve's provenance as the release stored it, for files with other times."""
    path = Path(directory, "solve.json")
    manifest = json.loads(path.read_text())
    provenance = manifest["facts"]["recipe"]
    del provenance["decoding"]
    provenance["stamps"], provenance["prints"] = {}, {"matte": list(map(hash_array, mattes))}
    provenance["inputs"]["clean plates"] = [(1001, hash_array(clean_image))]
    path.write_text(json.dumps(manifest))


def test_a_raised_black_and_a_transparent_clean_plate_match_a_legacy_solve():
    shot = write_png_shot(channels=4)
    mattes = np.where(shot.mattes, 255, 16).astype("u1")
    clean = convert_type(np.dstack([shot.truth[..., :3], shot.mattes[0]]), "u1")
    write_frames("matte/m.%04d.png", mattes)
    write_image("clean.png", clean, **{"oiio:UnassociatedAlpha": 1})
    command = "remove plate --matte matte --clean 1001=clean.png --solve saved -o"
    run_command(command, "first")
    convert_to_legacy("saved", mattes, convert_to_float(clean))
    run_command(command, "second")
    assert read_directory("second") == read_directory("first")

    mattes[1, 0, 0] = 17
    write_frames("matte/m.%04d.png", mattes)
    assert "another matte on frame 1002" in run_refused(command, "third")


def test_python_reads_the_inputs_of_a_legacy_solve_unchanged():
    shot = write_png_shot()
    mattes = np.where(shot.mattes, 1, 1e-5).astype("f4")
    clean = np.dstack([shot.truth, shot.mattes[0]])
    options = {"clean": {1001: clean}, "first_frame": 1001, "solve": "saved"}
    expected = cleanplate.remove(shot.plates, mattes, **options)[1]
    convert_to_legacy("saved", mattes, shot.truth)
    assert np.array_equal(cleanplate.remove(shot.plates, mattes, **options)[1], expected)


@pytest.mark.parametrize(
    ("last_frame", "stroke_frame", "expected_frame"),
    [(None, 1003, 995), (1010, 1010, 1002), (1010, 1003, 1003)],
)
def test_strokes_map_as_they_did_for_a_legacy_solve(last_frame, stroke_frame, expected_frame):
    stroke = {"frame": stroke_frame, "kind": "add", "points": [[1, 1]]}
    drawing = parse_strokes({"first_frame": 1001, "last_frame": last_frame, "strokes": [stroke]})
    frames, canvas = range(993, 1006), Window(0, 0, 8, 8)
    adapted = adapt_drawing(drawing, frames, Solve.open_saved(LEGACY_SOLVE))
    assert adapted.map_to_canvas(Shot(None, frames, canvas, canvas))[0].frame == expected_frame
    assert adapt_drawing(drawing, frames, None) == drawing
