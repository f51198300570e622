"""The command line's grammar. The nodes' controls come from plugin.json."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from cleanplate.errors import CleanplateError
from cleanplate.plugin import controls

CONTROL_PREFIX = "control:"  # keeps a control apart from an option of the same name
METAVARS = {"frames": "FRAMES", "names": "A,B", "folder": "DIR", "file": "FILE", "text": "NAME"}


class _Parser(argparse.ArgumentParser):
    """Raises CleanplateError for a mistake, instead of exiting."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)
        # So that `--frames -5-10` and `--key -3=mask.png` are values, not unknown options.
        self._negative_number_matcher = re.compile(r"-\d")

    def error(self, message: str) -> NoReturn:
        raise CleanplateError(f"{message}: see `{self.prog} --help`")


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the options by name, with the controls that were given under "controls"."""
    parser = _Parser(prog="cleanplate", description="Take an object out of a shot.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="Print the version.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help)

    for node_name in "remove", "segment":
        node = controls.load_manifest()["nodes"][node_name]
        _add_node_options(add_command(node_name, node["help"]), node_name, node["inputs"])
    paint = add_command("paint", "Write the best frame to paint, and a mask of what it is missing.")
    _add_node_options(paint, "remove", controls.load_manifest()["nodes"]["remove"]["inputs"], True)
    _add_run_options(add_command("run", "Run a job file, whole or one step of it."))
    _add_farm_options(add_command("farm", "Turn job files into an Open Job Description template."))
    index = add_command("index", "Write a page that ranks many shots' reports by uncertainty.")
    _add_path(index, "shots", nargs="+", help="Report directories, or job files.")
    _add_path(index, "-o", "--output", required=True, help="The page to write.")
    index.add_argument("--overwrite", action="store_true", help="Replace a page that is no index.")
    demo = add_command("demo", "Make a shot, remove an object from it, and show before and after.")
    _add_path(demo, "-o", "--output", default=Path("demo"), metavar="DIR")
    doctor = add_command("doctor", "Run a real kernel and model, and say how to fix what fails.")
    doctor.add_argument("--device", default="auto", metavar="NAME", help="The device to try.")
    setup = add_command("setup", "Fetch the models and build the kernels, once for this install.")
    _add_path(setup, "--weights", metavar="DIR", help="Weights, with no network.")
    cache = add_command("cache", "Show the cache of solves, or clear it.")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    ofx = add_command("install-ofx", "Build the OpenFX bundle into a directory.")
    _add_path(ofx, "directory", metavar="DIR")

    options = vars(parser.parse_args(arguments))
    values = {name: options.pop(name) for name in list(options) if name.startswith(CONTROL_PREFIX)}
    explicit = {n.removeprefix(CONTROL_PREFIX): v for n, v in values.items() if v is not None}
    return options | {"controls": explicit}


class _StoreOnce(argparse.Action):
    """Refuses a second value, which would silently replace the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: object, value: object, option: Any = None
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{option} takes one value and was given two, so combine or drop one")
        setattr(namespace, self.dest, value)


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from cleanplate.plugin.cli.doctor import get_version

        print(get_version())
        parser.exit()


def _add_node_options(
    parser: argparse.ArgumentParser, node_name: str, inputs: list[Any], is_paint: bool = False
) -> None:
    add = parser.add_argument
    add("plate", metavar="PLATE", help="A movie, or a sequence: p.####.exr, a directory, a frame.")
    kinds = (
        "An image, such as paint.####.exr." if is_paint else "A sequence, a directory or a movie."
    )
    add("-o", "--output", required=True, metavar="OUT", help=kinds)
    add("--layer", action=_StoreOnce, metavar="NAME", help="The EXR layer, part or view to use.")
    if node_name == "remove":
        input_help = {entry["name"]: entry["help"] for entry in inputs}
        add = parser.add_argument_group("mattes").add_argument
        add("--matte", action=_StoreOnce, help="What to remove: a sequence, a movie or one image.")
        for name in "Keep", "Avoid", "Shade":
            add(f"--{name.lower()}", action=_StoreOnce, metavar="MATTE", help=input_help[name])
        add("--clean", action="append", metavar="FRAME=FILE", help="A painted clean plate.")
    add = parser.add_argument_group("prompts (NAME: before a FRAME names the object)").add_argument
    add("--strokes", action="append", metavar="FILE", help="Outlines, strokes and planes, as JSON.")
    add("--key", action="append", metavar="FRAME=MASK", help="A mask, exact or rough.")
    add("--box", action="append", metavar="FRAME=X,Y,W,H", help="A box round the object.")
    add("--point", action="append", metavar="FRAME=X,Y", help="A point on the object.")
    group = parser.add_argument_group("controls")
    for control in controls.get_job_controls(node_name).values():
        if not (is_paint and control.name == "view"):
            _add_control(group, control)
    group = parser.add_argument_group("output")
    add = group.add_argument
    if is_paint:
        add("--frame", action=_StoreOnce, type=int, help="This frame, instead of the best one.")
    else:
        add("--frames", action=_StoreOnce, help="The frames to write, such as 1001-1010 or 1-9x2.")
    add("--depth", metavar="BITS", help="8, 10, 12, 16, half or float, even if that loses detail.")
    add("--codec", metavar="NAME", help="A codec, lossy or not: prores, dnxhr, h264:18, dwaa, ...")
    if node_name == "remove" and not is_paint:
        add("--report", metavar="DIR", help="Write a page to check the result on.")
    if not is_paint:
        _add_path(group, "--save-job", metavar="FILE", help="Write a job file instead of running.")
    _add_process_options(group)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_path(parser, "job", metavar="JOB", help="A job file.")
    steps = "prepare", "solve", "render", "encode", "report"
    add("--step", choices=steps, help="Do only this step.")
    add_frames = parser.add_mutually_exclusive_group().add_argument
    add_frames(
        "--frames", action=_StoreOnce, help="Render or prepare only these of the job's frames."
    )
    add_frames(
        "--openjd-frames", metavar="FRAMES", help="The same, where 1-9:2 is every second frame."
    )
    add("--on-error", choices=["fail", "defer"], help="defer leaves failing to `index`.")
    for control in controls.list_controls("remove"):
        if control.affects in ("storage", "machine"):
            _add_control(parser, control)
    _add_process_options(parser)


def _add_farm_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_path(parser, "jobs", nargs="+", metavar="JOB", help="Job files.")
    _add_path(parser, "-o", "--output", required=True, metavar="TEMPLATE", help="A .json to write.")
    add("--chunk", type=int, default=0, metavar="FRAMES", help="Frames in each render task.")
    _add_path(parser, "--report", metavar="DIR", help="Write every shot's report, and an index.")
    add("--program", default="", metavar="PATH", help="The cleanplate command on the farm.")
    add("--overwrite", action="store_true", help="Replace the template and the shots' outputs.")


def _add_process_options(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--overwrite", action="store_true", help="Replace existing files, but never an input.")
    styles = ["bar", "lines", "openjd", "none"]
    add("--progress", choices=styles, help="Default: a bar on a terminal, else lines.")


def _add_path(group: argparse._ActionsContainer, *names: str, **settings: Any) -> None:
    group.add_argument(*names, type=controls.resolve_path, **settings)


def _add_control(group: argparse._ActionsContainer, control: controls.Control) -> None:
    settings: dict[str, Any] = {"action": "store_true"}
    help = control.help.replace("%", "%%")
    if control.type != "bool":
        settings = {"metavar": "|".join(control.options) or METAVARS.get(control.type, "N")}
        help += f" Default: {control.default}." if control.default not in (None, "") else ""
    option = f"--{control.name.replace('_', '-')}"
    group.add_argument(
        option, dest=CONTROL_PREFIX + control.name, default=None, help=help, **settings
    )
