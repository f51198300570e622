"""Time a 48-frame HD removal through the OpenFX bundle against the command line.

    python -m benchmarks.speed.ofx_render DIRECTORY [--scrub]

Both start cold, in a fresh process with an empty cache, from the same ZIP EXR files, and
write the same. The bundle runs in the tests' host, which holds decoded frames as float RGBA, as
Nuke and Natron do. It reads and writes with the command line's code, so files cost the same.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from benchmarks.common.footage import FIRST_FRAME, read_image
from benchmarks.common.measure import build_module_command, run_with_empty_cache, time_call
from benchmarks.speed.host import DecodedFrames, Footage, generate_shot, open_host
from cleanplate.engine.image.window import Window
from cleanplate.plugin.media import exr
from cleanplate.plugin.ofx import bundle


def render_in_host(directory: Path, scrub: bool) -> None:
    """Render and write the shot through the bundle, or with `scrub` time the viewer."""
    cv2.setNumThreads(1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        matte, plate = Footage([]), Footage([])
        for footage, name in (matte, "matte"), (plate, "plate"):
            footage.frames = DecodedFrames(directory / name, pool)
            footage.offsets = [(0, 0)] * len(footage.frames)
        source = plate.frames.source
        host = open_host(directory)
        node = host.add_node("Remove", {"Source": plate, "Matte": matte})

        def write_frame(frame: int, result: np.ndarray) -> None:
            hole = Window.from_mask(matte.frames[frame - FIRST_FRAME][..., 0])
            layer, path = source.get_layer(frame), directory / f"node.{frame}.exr"
            rows = exr.get_rows_to_write(layer, hole, "")
            patched = cv2.cvtColor(result[rows.start : rows.stop], cv2.COLOR_RGBA2RGB)
            patched = patched.astype(plate.frames.file_dtype, copy=False)
            exr.write_patched(path, source.files[frame], layer, patched, patched, rows, "")

        if scrub:
            node.press_button("analyse")
            # Frames outside the range are only fetched and returned unchanged.
            for name, frames in ("solved", ""), ("passed through", str(FIRST_FRAME)):
                node.set_values(range=frames)
                fetch_count, start = (
                    len(plate.fetch_log) + len(matte.fetch_log),
                    time.perf_counter(),
                )
                for frame in source.frames[1:]:
                    node.render_frame(frame, viewer=True)
                count = len(source.frames) - 1
                seconds = (time.perf_counter() - start) / count
                fetches = (len(plate.fetch_log) + len(matte.fetch_log) - fetch_count) / count
                print(f"{name:15}{1000 * seconds:4.0f} ms and {fetches:.1f} fetches a frame")
        else:
            for future in [
                pool.submit(write_frame, frame, node.render_frame(frame)) for frame in source.frames
            ]:
                future.result()
        host.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a directory for the shot, which is generated once")
    parser.add_argument("--frames", type=int, default=48)
    parser.add_argument("--depth", choices=["half", "float"], default="half", help="of the files")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scrub", action="store_true", help="time the viewer on a solved shot")
    parser.add_argument("--host", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    directory = options.work.resolve() / f"{options.frames}-{options.depth}"
    if options.host:
        render_in_host(directory, scrub=False)
        return

    bundle.install_bundle(directory)
    if not (directory / "matte" / f"matte.{FIRST_FRAME + options.frames - 1}.exr").exists():
        generate_shot(directory, options.frames, options.depth)
    if options.scrub:
        os.environ["CLEANPLATE_CACHE"] = str(directory / "cache")
        render_in_host(directory, scrub=True)
        return
    program = Path(sys.executable).with_name("cleanplate")
    inputs = directory / "plate", "--matte", directory / "matte"
    arguments = f"--frames={options.frames}", f"--depth={options.depth}", "--host"
    commands = {
        "command line": [program, "remove", *inputs, "-o", directory / "command.####.exr"],
        "bundle": build_module_command("speed.ofx_render", directory.parent, *arguments),
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(options.repeats):
        for path in *directory.glob("command.*"), *directory.glob("node.*"):
            path.unlink()
        for name, command in commands.items():
            seconds[name].append(time_call(run_with_empty_cache, command))
    for name, times in seconds.items():
        print(f"{name:14}{median(times):5.1f} s, the median of", *(f"{t:.1f}" for t in times))
    print(f"ratio         {median(seconds['bundle']) / median(seconds['command line']):5.2f}")
    middle = FIRST_FRAME + options.frames // 2
    results = [read_image(directory / f"{name}.{middle}.exr") for name in ("command", "node")]
    print(f"the results differ by at most {np.abs(results[0] - results[1]).max():.2g}")


if __name__ == "__main__":
    main()
