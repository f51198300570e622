"""Read labelled clips, and read and write image sequences.

A clip is a directory with clip.mp4 or frames/, and masks/.
"""

from pathlib import Path

import cv2
import numpy as np
import OpenImageIO as oiio

FIRST_FRAME = 1001


def read_clip(directory: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return a clip's RGB frames (float, 0 to 1) and its label images (0 is background)."""
    movie_path = directory / "clip.mp4"
    if movie_path.exists():
        capture, frames = cv2.VideoCapture(str(movie_path)), []
        while (frame := capture.read()[1]) is not None:
            frames.append(frame)
    else:
        frames = [cv2.imread(str(path)) for path in sorted((directory / "frames").iterdir())]
    labels = [
        cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        for path in sorted((directory / "masks").iterdir())
    ]
    return [frame[..., ::-1].astype(np.float32) / 255 for frame in frames], labels


def read_image(path: Path) -> np.ndarray:
    """Return a file's pixels as float, shaped (height, width, channels)."""
    image = oiio.ImageBuf(str(path))
    pixels = image.get_pixels(oiio.FLOAT)
    if image.has_error or pixels is None:
        raise OSError(f"cannot read {path}: {image.geterror()}")
    return pixels


def read_matte(path: Path) -> np.ndarray:
    """Return a matte's coverage: the alpha channel where the file has one, else the first."""
    pixels = read_image(path)
    return pixels[..., 3 if pixels.shape[2] >= 4 else 0]


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write half-float ZIP for .exr and 8 bits for anything else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = oiio.ImageBuf(np.ascontiguousarray(np.atleast_3d(pixels), np.float32))
    image.specmod().attribute("png:compressionLevel", 1)
    if not image.write(str(path), "half" if path.suffix == ".exr" else "uint8"):
        raise OSError(f"cannot write {path}: {image.geterror()}")


def list_frame_files(directory: Path) -> list[Path]:
    """Return the files of `directory` that have a four-digit frame number, in order."""
    return sorted(directory.glob("*.[0-9][0-9][0-9][0-9].*"))


def get_sequence_pattern(directory: Path) -> str:
    """Return the #### pattern of the sequence that is named after its `directory`."""
    return str(directory / f"{directory.name}.####{list_frame_files(directory)[0].suffix}")


def write_plate(shot_directory: Path, frames: list[np.ndarray]) -> str:
    """Write `frames` (0 to 1) as the PNG sequence plate/, and return its pattern."""
    for number, frame in enumerate(frames, FIRST_FRAME):
        write_image(shot_directory / "plate" / f"plate.{number}.png", frame)
    return get_sequence_pattern(shot_directory / "plate")


def list_clips(footage_directory: Path) -> list[Path]:
    """Return the clip directories in `footage_directory`, sorted by name."""
    return sorted(path.parent for path in footage_directory.glob("*/masks"))
