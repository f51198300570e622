"""The lower bound on any removal's time: read each plate and matte, and write the plate.

python -m benchmarks.common.floor SHOT_DIRECTORY OUTPUT_DIRECTORY
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import OpenImageIO as oiio

from benchmarks.common.footage import list_frame_files


def transcode_frame(plate_path: Path, matte_path: Path, output_directory: Path) -> None:
    """Decode both files, and encode the plate into `output_directory`."""
    image = oiio.ImageBuf(str(plate_path))
    succeeded = image.read(force=True) and oiio.ImageBuf(str(matte_path)).read(force=True)
    image.specmod().attribute("png:compressionLevel", 1)
    if not (succeeded and image.write(str(output_directory / plate_path.name))):
        raise OSError(f"cannot copy {plate_path}")


if __name__ == "__main__":
    shot_directory, output_directory = map(Path, sys.argv[1:])
    pairs = zip(
        list_frame_files(shot_directory / "plate"),
        list_frame_files(shot_directory / "matte"),
        strict=True,
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda pair: transcode_frame(*pair, output_directory), pairs))
