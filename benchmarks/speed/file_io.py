"""Time reading a frame and writing it back patched, beside OpenImageIO's own read and write.

python -m benchmarks.speed.file_io PLATE MATTE
"""

import sys
import tempfile
import time
from pathlib import Path

import OpenImageIO as oiio

from cleanplate.engine.image.window import Window
from cleanplate.plugin.media.clips import Plate, RenderedFrame, open_matte
from cleanplate.plugin.media.encoding import Encoding
from cleanplate.plugin.media.source import open_source
from cleanplate.plugin.media.write_images import ImageWriter


def main():
    source = open_source(Path(sys.argv[1]))
    plate = Plate(source, source.frames[:8])
    matte, canvas = open_matte(Path(sys.argv[2]), plate, 1), plate.shot.canvas
    suffix = plate.get_path(plate.shot.frames[0]).suffix.lower()
    writer = ImageWriter(plate, Encoding(suffix), source.depth, is_plate=True)
    total_seconds = dict.fromkeys(["read", "write", "OpenImageIO read", "OpenImageIO write"], 0.0)

    def accumulate_cpu_time(name, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        total_seconds[name] += time.process_time() - start
        return result

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / f"frame{suffix}"
        for frame in plate.shot.frames:
            pixels = accumulate_cpu_time("read", plate.read_window, frame, canvas)
            result = RenderedFrame(
                pixels, Window.from_mask(matte.read_window(frame, canvas)), pixels
            )
            accumulate_cpu_time("write", writer.write_frame, path, frame, result)
            image = oiio.ImageBuf(str(plate.get_path(frame)))
            accumulate_cpu_time("OpenImageIO read", image.read, 0, 0, True)
            image.specmod().attribute("png:compressionLevel", 1)
            accumulate_cpu_time("OpenImageIO write", image.write, str(path))
    for name, total in total_seconds.items():
        print(f"{name:18} {1000 * total / len(plate.shot.frames):6.1f} ms a frame")


if __name__ == "__main__":
    main()
