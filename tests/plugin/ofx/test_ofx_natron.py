"""Both nodes in a real NatronRenderer, which NATRON_RENDERER names.

It needs openfx-io's PFM reader and writer, in its own install or on OFX_PLUGIN_PATH.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import ofx_shots as shots
import OpenImageIO as oiio
import pytest

RENDERER = os.environ.get("NATRON_RENDERER")
FOOTAGE = Path(__file__).resolve().parents[4] / "shared" / "footage" / "tennis"
FRAMES = range(1001, 1009)

pytestmark = pytest.mark.skipif(not RENDERER, reason="NATRON_RENDERER is not set")

# Run by Natron's own Python, after a line that sets `settings`.
GRAPH = """
read = app.createNode("fr.inria.openfx.ReadPFM")
read.getParam("filename").setValue(settings["plate"])
segment = app.createNode("org.cleanplate.Segment")
segment.connectInput(0, read)
segment.getParam("strokes").setValue(settings["strokes"])
remove = app.createNode("org.cleanplate.Remove")
remove.setScriptName("remover")
for index, node in enumerate([read, segment] if settings["to_matte"] else [segment]):
    remove.connectInput(index, node)
remove.getParam("grow").setValue(2)
write = app.createNode("fr.inria.openfx.WritePFM")
write.setScriptName("writer")
write.connectInput(0, remove)
write.getParam("filename").setValue(settings["output"])
write.getParam("formatType").set_values("input")
if settings["solve"]:
    remove.getParam("solve").setValue(settings["solve"])
    remove.getParam("lock").trigger()
app.saveProjectAs(settings["project"])
"""


def load_footage():
    """Return linear float frames and a loose outline: of real footage, if it is there."""
    if not FOOTAGE.exists():
        return shots.make_plates(len(FRAMES)), shots.make_outline()
    movie = cv2.VideoCapture(str(FOOTAGE / "clip.mp4"))
    frames = [(movie.read()[1][..., ::-1] / np.float32(255)) ** 2.2 for _ in FRAMES]
    mask = cv2.imread(str(min((FOOTAGE / "masks").iterdir())), cv2.IMREAD_GRAYSCALE)
    dilated = cv2.dilate(mask, np.ones((21, 21)))
    return frames, cv2.convexHull(cv2.findNonZero(dilated))[:, 0].tolist()


def pop_frames(directory, name):
    """Return a render's frames and delete them. Natron's exit status is not reliable."""
    frames = []
    for path in (directory / f"{name}.{frame}.pfm" for frame in FRAMES):
        assert path.exists(), (directory / "natron.log").read_text()
        frames.append(cv2.imread(str(path), cv2.IMREAD_UNCHANGED)[..., ::-1])
        path.unlink()
    return frames


@pytest.fixture(scope="module")
def shot(tmp_path_factory):
    """The plate's files, the strokes, and the command line's result."""
    directory = tmp_path_factory.mktemp("natron")
    frames, outline = load_footage()
    for number, frame in zip(FRAMES, frames, strict=True):
        cv2.imwrite(str(directory / f"plate.{number}.pfm"), frame[..., ::-1])
        oiio.ImageBuf(np.ascontiguousarray(frame)).write(str(directory / f"plate.{number}.exr"))
    stroke = {"object": "player", "frame": FRAMES[0], "kind": "outline", "points": outline}
    (directory / "strokes.json").write_text(json.dumps({"version": 1, "strokes": [stroke]}))
    command = "remove plate.####.exr -o clean.####.exr --strokes strokes.json --grow 2"
    program = Path(sys.executable).with_name("cleanplate")
    subprocess.run([program, *command.split()], cwd=directory, check=True)
    clean = [oiio.ImageBuf(str(directory / f"clean.{n}.exr")).get_pixels() for n in FRAMES]
    assert all((after != before).mean() > 0.01 for after, before in zip(clean, frames, strict=True))
    return directory, clean


@pytest.mark.parametrize("to_matte", [True, False], ids=["into Matte, locked", "into Source"])
def test_natron_equals_the_command_line_before_and_after_a_reload(bundle, shot, tmp_path, to_matte):
    directory, expected = shot

    def run_natron(file, cache):
        plugins = os.pathsep.join([str(bundle.parent), os.environ.get("OFX_PLUGIN_PATH", "")])
        environment = {"XDG_CACHE_HOME": tmp_path / cache, "XDG_CONFIG_HOME": tmp_path / "settings"}
        environment |= {"CLEANPLATE_CACHE": tmp_path / cache / "solves", "OFX_PLUGIN_PATH": plugins}
        with (tmp_path / "natron.log").open("w") as log:
            command = [RENDERER, "-w", "writer", f"{FRAMES[0]}-{FRAMES[-1]}", file]
            subprocess.run(
                command, env=os.environ | environment, stdout=log, stderr=log, timeout=600
            )
        return pop_frames(tmp_path, "out")

    settings = {
        "plate": str(directory / "plate.####.pfm"),
        "strokes": (directory / "strokes.json").read_text(),
        "to_matte": to_matte,
        "output": str(tmp_path / "out.####.pfm"),
        "solve": str(tmp_path / "lock") * to_matte,
        "project": str(tmp_path / "shot.ntp"),
    }
    (tmp_path / "graph.py").write_text(f"settings = {settings!r}\n{GRAPH}")
    shots.assert_same_rgb(run_natron(tmp_path / "graph.py", "first"), expected)
    assert "cleanplate1:" in (tmp_path / "shot.ntp").read_text()
    shots.assert_same_rgb(run_natron(tmp_path / "shot.ntp", "second"), expected)
    assert (tmp_path / "second" / "solves").exists() != to_matte  # a lock solves nothing
