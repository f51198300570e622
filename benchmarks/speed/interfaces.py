"""Time each method, quality, model and edge through the command line, Python and OpenFX.

    python -m benchmarks.speed.interfaces DIRECTORY [--size 3840x2160] [--frames 24] [CASE ...]

The shot is generated, in half ZIP EXR, and nothing was tuned on it. Each figure starts from a fresh
process and an empty cache. The command line goes from files to files. Python and the tests' OpenFX
host hold the frames in memory: `first` is start-up, the solve and one frame, `next` each frame
after it, and `stroke` the viewer's response to a correction.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cleanplate
from benchmarks.common.footage import FIRST_FRAME
from benchmarks.common.measure import (
    build_module_command,
    measure_process,
    print_row,
    run_with_empty_cache,
    time_call,
)
from benchmarks.common.prompts import simulate_strokes
from benchmarks.speed.host import DecodedFrames, Footage, generate_shot, open_host
from cleanplate.plugin.ofx import bundle

CASES = {
    "remove": ("remove", {}),
    "remove-draft": ("remove", {"quality": "draft"}),
    "remove-best": ("remove", {"quality": "best"}),
    "patch": ("remove", {"method": "patch"}),
    "embed": ("remove", {"method": "embed"}),
    "flownet": ("remove", {"flow": "flownet"}),
    "shadow": ("remove", {"shadow": 60}),
    "segment": ("segment", {}),
    "segment-draft": ("segment", {"quality": "draft"}),
    "segment-best": ("segment", {"quality": "best"}),
    "tight": ("segment", {"edge": "tight"}),
    "soft": ("segment", {"edge": "soft"}),
    "deeplab": ("segment", {"model": "deeplab"}),
}


def measure_in_memory(shot_directory, case, interface):
    """Return the seconds of each request of `case`; `interface` is "python" or "openfx"."""
    node, controls = CASES[case]
    with ThreadPoolExecutor() as pool:
        plates, mattes = (
            list(DecodedFrames(shot_directory / name, pool)) for name in ("plate", "matte")
        )
    strokes = json.loads((shot_directory / "strokes.json").read_text())
    if interface == "python":
        prompt = mattes if node == "remove" else strokes
        colours = [np.ascontiguousarray(plate[..., :3]) for plate in plates]
        render = getattr(cleanplate, node)(colours, prompt, first_frame=FIRST_FRAME, **controls)
        times = [time_call(render.__getitem__, index) for index in range(len(plates))]
        return {"first": times[0], "next": np.mean(times[1:])}

    host = open_host(shot_directory)
    inputs = {"Source": Footage(plates)} | ({"Matte": Footage(mattes)} if node == "remove" else {})
    stroke_controls = {"strokes": json.dumps(strokes)} if node == "segment" else {}
    effect = host.add_node(node.title(), inputs, **controls, **stroke_controls)
    times = [time_call(effect.render_frame, FIRST_FRAME + index) for index in range(len(plates))]
    row = {"first": times[0], "next": np.mean(times[1:])}
    if stroke_controls:
        frame, inside = FIRST_FRAME + 5, np.argwhere(mattes[5][..., 0])[0, ::-1].tolist()
        strokes["strokes"] += [
            {"object": "thing", "frame": frame, "kind": "add", "points": [inside]}
        ]
        effect.set_values(strokes=json.dumps(strokes))
        row["stroke"] = time_call(effect.render_frame, frame, viewer=True)
    host.close()
    return row


def measure_command_line(shot_directory, case, *extra_options):
    """Return the time and peak memory of `case`, from files to files."""
    node, controls = CASES[case]
    inputs = (
        ("--matte", shot_directory / "matte")
        if node == "remove"
        else ("--strokes", shot_directory / "strokes.json")
    )
    options = [f"--{name}={value}" for name, value in controls.items()]
    output = shot_directory / "out" / "out.####.exr"
    command = [
        "cleanplate",
        node,
        shot_directory / "plate",
        *inputs,
        "-o",
        output,
        *options,
        *extra_options,
    ]
    return measure_process(command, output.parent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a directory for the shot, which is generated once")
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--size", default="960x540")
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--interface", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.interface:
        print(json.dumps(measure_in_memory(args.work, args.cases[0], args.interface)))
        return
    shot_directory = args.work.resolve() / f"{args.size}-{args.frames}"
    if not (shot_directory / "strokes.json").exists():
        generate_shot(shot_directory, args.frames, "half", tuple(map(int, args.size.split("x"))))
        with ThreadPoolExecutor() as pool:
            mask = np.uint8(DecodedFrames(shot_directory / "matte", pool)[0][..., 0])
        strokes = {"version": 1, "strokes": simulate_strokes(mask, "outline")}
        (shot_directory / "strokes.json").write_text(json.dumps(strokes))
    bundle.install_bundle(shot_directory)

    print_row(
        "floor",
        measure_process(
            build_module_command("common.floor", shot_directory, shot_directory / "out"),
            shot_directory / "out",
        ),
    )
    print_row("--help", measure_process(["cleanplate", "--help"], shot_directory / "out"))
    print_row(
        "remove, report",
        measure_command_line(
            shot_directory, "remove", "--report", shot_directory / "out" / "report"
        ),
    )
    for case in args.cases or CASES:
        row = measure_command_line(shot_directory, case)
        for interface in "python", "openfx":
            command = build_module_command(
                "speed.interfaces", shot_directory, case, "--interface", interface
            )
            output = run_with_empty_cache(command)
            row |= {f"{interface}_{key}": value for key, value in json.loads(output).items()}
        print_row(case, row, ".3g")


if __name__ == "__main__":
    main()
