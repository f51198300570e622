"""The demo: generate a shot, remove an object from one outline, and write a comparison."""

import json
from pathlib import Path

import av
import numpy as np

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image
from cleanplate.engine.storage.files import write_atomically
from cleanplate.errors import CleanplateError
from cleanplate.plugin import runner
from cleanplate.plugin.batch import job_spec
from cleanplate.plugin.cli import demo_shot
from cleanplate.plugin.media import png
from cleanplate.plugin.media.source import open_source

FIRST_FRAME = 1001
FRAMES_PER_SECOND = 12
JOB_FILE_NAME = "demo-job.json"  # it marks a directory whose outputs are an earlier demo's
OUTPUT_NAMES = "plate", "clean", "report", "strokes.json", "before-after.png", "before-after.mp4"


def run_demo(directory: Path, context: ExecutionContext) -> None:
    """Write the demo's inputs and results in `directory`, and report the PSNR of the fill."""
    job_path = directory / JOB_FILE_NAME
    if not job_path.exists() and any((directory / name).exists() for name in OUTPUT_NAMES):
        raise CleanplateError(f"{directory} holds files that the demo would replace: name another")
    open_device(context.device, context.threads)  # without a device, fail before any work
    frames = list(demo_shot.generate_frames())
    _write_inputs(directory, frames)
    runner.run_job(job_spec.read_job_file(job_path), context, overwrite=True)

    output = open_source(directory / "clean" / "clean.####.png")
    comparisons, mean_squared_errors = [], []
    for number, frame in enumerate(frames, FIRST_FRAME):
        result = output.read_frame(number)
        comparisons.append(np.hstack([frame.plate, result]))
        difference: Image = result.astype(np.float32) - frame.ground_truth
        hole = frame.matte > 0
        mean_squared_errors.append(float(np.square(difference)[hole].mean()))
    image_path, movie_path = directory / "before-after.png", directory / "before-after.mp4"
    with write_atomically(image_path) as partial_path:
        png.write_png(partial_path, np.vstack([comparisons[0], comparisons[len(frames) // 2]]))
    with write_atomically(movie_path) as partial_path:
        _write_movie(partial_path, comparisons)
    psnr = 10 * np.log10(255**2 / np.mean(mean_squared_errors))
    context.report_status(
        f"Where the butterfly was, the result is {psnr:.1f} dB from the true background."
    )
    context.report_status(f"Look at {image_path} and {movie_path}")


def _write_inputs(directory: Path, frames: list[demo_shot.DemoFrame]) -> None:
    """Write the job file, a strokes file with one outline, and the plate."""
    points = demo_shot.compute_outline(frames[0].matte)
    stroke = {"object": "butterfly", "frame": FIRST_FRAME, "kind": "outline", "points": points}
    job = {"version": 1, "command": "remove", "plate": "plate/plate.####.png"}
    job |= {"strokes": "strokes.json", "output": "clean/clean.####.png", "report": "report"}
    documents = {JOB_FILE_NAME: job, "strokes.json": {"version": 1, "strokes": [stroke]}}
    for name, document in documents.items():
        with write_atomically(directory / name) as partial_path:
            partial_path.write_text(json.dumps(document), encoding="utf-8")
    for number, frame in enumerate(frames, FIRST_FRAME):
        with write_atomically(directory / "plate" / f"plate.{number}.png") as partial_path:
            png.write_png(partial_path, frame.plate)


def _write_movie(path: Path, images: list[Image]) -> None:
    """Encode uint8 RGB `images` as H.264, which any player opens."""
    with av.open(str(path.absolute()), "w", "mp4") as movie:
        stream = movie.add_stream("h264", FRAMES_PER_SECOND, {"crf": "14", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for image in images:
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        movie.mux(stream.encode(None))
