"""Time Segment beside the reference SAM 2.1 tiny (transformers, 1024 px, float32).

python -m benchmarks.speed.segment FOOTAGE [CLIP ...]

Cleanplate is timed as a complete process, from PNG files to PNG files, with an empty cache. The
reference is timed on its tracking step with a full memory bank, which costs the same on any clip.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common.footage import list_clips, read_clip
from benchmarks.common.measure import build_module_command
from cleanplate.onnx_models.runtime.registry import SAM2

MEMORY_BANK_SIZE = 7
TIMED_FRAME_COUNT = 2


def time_reference(clip: Path) -> float:
    """Return the seconds that the reference takes to track one frame of `clip`."""
    import torch
    from transformers import Sam2VideoInferenceSession, Sam2VideoModel

    model = Sam2VideoModel.from_pretrained(SAM2.repository, revision=SAM2.revision).eval()
    frames, labels = read_clip(clip)
    images = [
        cv2.resize(frame, (1024, 1024)) for frame in frames[: MEMORY_BANK_SIZE + TIMED_FRAME_COUNT]
    ]
    video = (np.array(images) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    session = Sam2VideoInferenceSession(
        torch.from_numpy(video).float().permute(0, 3, 1, 2).contiguous(),
        1024,
        1024,
        dtype=torch.float32,
    )
    mask = torch.from_numpy(cv2.resize(labels[0], (1024, 1024)) > 0).float()
    session.add_mask_inputs(session.obj_id_to_idx(1), 0, mask[None, None])
    session.obj_with_new_inputs = [1]
    seconds = []
    for index in range(len(images)):
        start = time.perf_counter()
        with torch.inference_mode():
            model(session, frame_idx=index)
        seconds.append(time.perf_counter() - start)
    return min(seconds[MEMORY_BANK_SIZE:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path)
    parser.add_argument("clips", nargs="*", help="default: all")
    args = parser.parse_args()
    reference_seconds = time_reference(list_clips(args.footage)[0])
    print(f"reference s_per_frame={reference_seconds:.2f}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        rows_path = Path(directory) / "rows.json"
        command = build_module_command("quality.run", "segment", *args.clips)
        subprocess.run(
            [*command, "--footage", args.footage, "--work", directory, "--json", rows_path],
            check=True,
        )
        product_seconds = json.loads(rows_path.read_text())["mean mask"]["s_per_frame"]
    print(f"speedup {reference_seconds / product_seconds:.1f} ({product_seconds:.3f} s/frame)")


if __name__ == "__main__":
    main()
