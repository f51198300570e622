"""End-point error of a flow estimator, in pixels, beside OpenCV's DIS (medium preset).

python -m benchmarks.quality.flow [--pairs DIRECTORY] [--flow FILE.onnx]

DIRECTORY has a subdirectory for each pair, with frame10.png, frame11.png and truth.npz. The
generated scenes use a dataset seed that FlowNet was not trained on. In their holes, DIS is
completed as in the baseline.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common.baseline import complete_flow
from benchmarks.common.measure import print_row
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.motion.flow import compute_dense_flow, create_flow_estimator
from cleanplate.onnx_models.training.flow_scenes import SceneGenerator

TEST_DATASET_SEED, SCENE_COUNT, SCENE_SHAPE = 2, 300, (256, 320)
HOLE_DILATION_KERNEL = np.ones((17, 17), np.uint8)


def estimate_baseline_flow(frames, mattes):
    """Return DIS flow between two uint8 `frames`, completed around both bool `mattes`."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*frames, None)
    return complete_flow(
        flow, cv2.dilate(mattes.any(axis=0).view(np.uint8), HOLE_DILATION_KERNEL) == 0
    )


def compute_endpoint_errors(method, frames, mattes, true_flow):
    """Return the end-point error (height, width) of `method`, in pixels."""
    return np.linalg.norm(method(frames, mattes) - true_flow, axis=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, metavar="DIRECTORY")
    parser.add_argument("--flow", default="flownet")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    flow = create_flow_estimator(args.flow, ExecutionContext(1))
    methods = {
        "dis_medium": estimate_baseline_flow,
        Path(args.flow).stem: lambda frames, mattes: compute_dense_flow(
            flow, *np.where(mattes, np.float32("nan"), frames)
        ),
    }
    for pair in sorted(args.pairs.glob("*/")) if args.pairs else ():
        frames = np.array([cv2.imread(pair / f"frame{n}.png", 0) for n in (10, 11)])
        (true_flow,) = np.load(pair / "truth.npz").values()
        scene = frames, np.zeros(frames.shape, bool), true_flow
        print_row(
            pair.name,
            {
                name: np.nanmean(compute_endpoint_errors(method, *scene))
                for name, method in methods.items()
            },
            ".3f",
        )

    generator = SceneGenerator(TEST_DATASET_SEED)
    scenes = [
        s
        for seed in range(SCENE_COUNT)
        if (s := generator.generate_scene(seed, SCENE_SHAPE)).mattes[0].any()
    ]
    inside, outside, seconds = {}, {}, {}
    for name, method in methods.items():
        start = time.perf_counter()
        maps = [(compute_endpoint_errors(method, *scene), scene.mattes[0]) for scene in scenes]
        seconds[name] = (time.perf_counter() - start) / len(scenes)
        inside[name] = np.mean([error[hole].mean() for error, hole in maps])
        outside[name] = np.mean([error[~hole].mean() for error, hole in maps])
    print_row(f"{len(scenes)} scenes, in hole", inside, ".3f")
    print_row("  outside it", outside, ".3f")
    print_row("  seconds a pair", seconds, ".3f")


if __name__ == "__main__":
    main()
