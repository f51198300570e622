"""Small shots with a known background, and file access that is independent of the product."""

import contextlib
import io
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import OpenImageIO as oiio

from cleanplate.plugin.cli import main

FORMATS = Path(__file__).resolve().parents[3] / "shared" / "formats"
SCRIPTS = sysconfig.get_path("scripts")
CLEANPLATE = shutil.which("cleanplate", path=SCRIPTS)
TYPE_NAMES = {"float16": "half", "float32": "float"}


class Shot(NamedTuple):
    plates: np.ndarray  # float32, 0 to 1
    mattes: np.ndarray  # bool
    truth: np.ndarray  # the ground-truth background of every frame


def create_shot(count=3, size=(96, 64), channels=3, seed=0):
    """Return a static texture with a white square whose positions do not overlap."""
    width, height = size
    noise = np.random.default_rng(seed).random((height, width, channels), np.float32)
    truth = np.atleast_3d(cv2.GaussianBlur(noise, (0, 0), 2))
    truth = np.clip(0.4 + 1.5 * (truth - 0.5), 0.05, 0.75)
    mattes = np.zeros((count, height, width), bool)
    for index, matte in enumerate(mattes):
        left = 9 + 32 * (index % 3) + index // 3 % 4
        matte[21:33, left : left + 12] = True
    return Shot(np.where(mattes[..., None], np.float32(1), truth), mattes, truth)


def convert_type(values, dtype):
    dtype = np.dtype(dtype)
    scale = np.iinfo(dtype).max if dtype.kind == "u" else None
    return np.rint(values.astype("d") * scale).astype(dtype) if scale else values.astype(dtype)


def create_spec(pixels, names=None, origin=(0, 0), display=None, tile=0, types=(), **attributes):
    height, width, channels = np.atleast_3d(pixels).shape
    spec = oiio.ImageSpec(
        width, height, channels, TYPE_NAMES.get(pixels.dtype.name, pixels.dtype.name)
    )
    spec.channelnames = tuple(names or {1: "Y", 2: "YA", 3: "RGB", 4: "RGBA"}[channels])
    spec.alpha_channel = spec.channelnames.index("A") if "A" in spec.channelnames else -1
    spec.channelformats = tuple(map(oiio.TypeDesc, types))
    spec.x, spec.y = origin
    spec.full_x, spec.full_y, spec.full_width, spec.full_height = display or (0, 0, width, height)
    spec.tile_width = spec.tile_height = tile
    for name, value in attributes.items():
        spec.attribute(name, *(value if isinstance(value, tuple) else [value]))
    return spec


def write_image(path, pixels, **settings):
    write_parts(path, [(create_spec(pixels, **settings), pixels)])


def write_parts(path, parts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file = oiio.ImageOutput.create(str(path))
    specs = tuple(spec for spec, _ in parts)
    assert file.open(str(path), specs if len(parts) > 1 else specs[0]), file.geterror()
    for index, (spec, pixels) in enumerate(parts):
        assert index == 0 or file.open(str(path), spec, "AppendSubimage")
        assert file.write_image(np.ascontiguousarray(np.atleast_3d(pixels))), file.geterror()
    assert file.close()


def write_frames(pattern, frames, first=1001, **settings):
    for number, pixels in enumerate(frames, first):
        pixels = convert_type(pixels, "u1") if pixels.dtype == bool else pixels
        write_image(str(pattern) % number, pixels, **settings)


def read_image(path, part=0, type=None):
    """Return a part's spec, and its pixels as they are stored."""
    hints = oiio.ImageSpec()
    hints.attribute("oiio:UnassociatedAlpha", 1)
    file = oiio.ImageInput.open(str(path), hints)
    assert file, oiio.geterror()
    spec = oiio.ImageSpec(file.spec(part, 0))
    pixels = file.read_image(part, 0, 0, spec.nchannels, type or spec.format)
    assert pixels is not None, file.geterror()
    file.close()
    return spec, pixels


def describe_spec(spec, *excluded_names):
    """Return the windows, channels, types and attributes of `spec`, for comparison."""
    attributes = {a.name: str(a.value) for a in spec.extra_attribs if a.name not in excluded_names}
    types = [str(spec.channelformat(index)) for index in range(spec.nchannels)]
    return str(spec.roi), str(spec.roi_full), spec.channelnames, types, attributes


def has_same_bits(first, second):
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def write_png_shot(count=3, **settings):
    """Write plate/p.####.png and matte/m.####.png in the current directory."""
    shot = create_shot(count, **settings)
    write_frames("plate/p.%04d.png", convert_type(shot.plates, "u1"))
    write_frames("matte/m.%04d.png", shot.mattes)
    return shot


def read_directory(directory):
    files = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def call_main(*arguments):
    """Run a command, whose first argument is split at spaces. Return status, output and errors."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([*arguments[0].split(), *map(str, arguments[1:])])
    return status, stdout.getvalue(), stderr.getvalue()


def run_command(*arguments):
    status, stdout, stderr = call_main(*arguments)
    assert (status, stderr) == (0, ""), stderr
    return stdout


def run_refused(*arguments):
    """Return the one line with which a command fails, having changed no file."""
    before = read_directory(".")
    status, _, stderr = call_main(*arguments)
    assert status == 1
    assert stderr.startswith("cleanplate: ") and stderr.count("\n") == 1
    assert read_directory(".") == before
    return stderr
