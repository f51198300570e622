"""Write a node's job file. Hosts do not report the files behind an input, so controls name them."""

from pathlib import Path
from typing import Any

from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.plugin.batch.job_spec import JobSpec, parse_job_spec, read_job_file
from cleanplate.plugin.batch.paths import get_file_identity
from cleanplate.plugin.controls import Effect, get_control_names, list_controls
from cleanplate.plugin.nodes.inputs import MATTE_NAMES
from cleanplate.plugin.session.inputs import HostInputs
from cleanplate.plugin.session.packed_strokes import read_display_strokes
from cleanplate.plugin.session.state import NodeState
from cleanplate.plugin.strokes import Drawing

LOCAL_EFFECTS: tuple[Effect, ...] = "storage", "machine"  # such controls are not exported


def export_job(state: NodeState) -> Path:
    """Write the file that the `job` control names, and return its path."""
    path, node_name = Path(_require_path(state, "job")), state.host.node_name
    local_names = get_control_names(node_name, *LOCAL_EFFECTS)
    controls = {
        control.name: state[control.name]
        for control in list_controls(node_name)
        if control.name not in local_names and state[control.name] != control.default
    }
    document: dict[str, Any] = {"command": node_name, "controls": controls}
    document |= {name: _require_path(state, f"job_{name}") for name in ("plate", "output")}
    (_add_prompts if node_name == "segment" else _add_mattes)(document, state)
    job_spec = parse_job_spec(document, path.parent)
    try:
        job_spec.write_file(path, overwrite=_check_destination(path, job_spec))
    except OSError as error:
        raise CleanplateError(f"cannot write the job {path}: {explain_os_error(error)}") from None
    return path


def _check_destination(path: Path, job_spec: JobSpec) -> bool:
    """Return whether `path` holds an earlier export of this job, and refuse any other file.

    An earlier export has the same command, and the same plate or the same output.
    """
    if get_file_identity(path) == get_file_identity(job_spec.output):
        raise CleanplateError(f"{path} is both the job file and its output: name another")
    if not path.exists():
        return False
    try:
        existing = read_job_file(path)
    except CleanplateError:
        raise CleanplateError(f"{path} is not a job file, so it is kept: name another") from None
    pairs = (existing.plate, job_spec.plate), (existing.output, job_spec.output)
    shares_file = any(get_file_identity(old) == get_file_identity(new) for old, new in pairs)
    if existing.command != job_spec.command or not shares_file:
        raise CleanplateError(
            f"{path} is another job ({existing.command} {existing.plate}), so it is kept: "
            "name another file, or delete it"
        )
    return True


def _add_prompts(document: dict[str, Any], state: NodeState) -> None:
    strokes, shot = read_display_strokes(state)
    if strokes:
        document["strokes"] = Drawing.from_canvas(strokes, shot)
    object_name = state["key_object"].strip()
    document["key"] = [
        f"{object_name}:{frame}={_require_path(state, 'job_key')}" for frame in state["key"] or ()
    ]
    if shot.colorspace:
        document["controls"].setdefault("colorspace", shot.colorspace)


def _add_mattes(document: dict[str, Any], state: NodeState) -> None:
    inputs = HostInputs(state, check_id=0)
    for name in MATTE_NAMES:
        if state[f"job_{name}"] or inputs.is_connected(name.title(), [state.host.frame]):
            document[name] = _require_path(state, f"job_{name}")
    document["clean"] = [
        f"{frame}={_require_path(state, 'job_clean')}" for frame in state["clean"] or ()
    ]
    if "matte" not in document:
        document["matte"] = document["plate"]
        document["controls"].setdefault("channel", "A")
    elif document["matte"].lower().endswith(".json"):
        _merge_segment_job(document, read_job_file(Path(document.pop("matte"))))


def _merge_segment_job(document: dict[str, Any], segment_job: JobSpec) -> None:
    """Add the prompts and controls of `segment_job`. A job has one value for a shared control."""
    if segment_job.command != "segment":
        raise CleanplateError("Matte file is a remove job: name the job that Segment exported")
    segment_document, controls = segment_job.to_document(), document["controls"]
    for name in segment_document.keys() & {"strokes", "key", "box", "point"}:
        document[name] = segment_document[name]
    local_names = get_control_names("segment", *LOCAL_EFFECTS)
    segment_controls = {n: v for n, v in segment_job.controls.items() if n not in local_names}
    for control in list_controls("segment"):
        name, default = control.name, control.default
        differs = segment_controls.get(name, default) != controls.get(name, default)
        if "remove" in control.nodes and differs:
            raise CleanplateError(
                f"Segment and Remove differ in {name}, and a job has one value: make them equal"
            )
    document["controls"] = segment_controls | controls


def _require_path(state: NodeState, name: str) -> str:
    if not (path := state.get_path(name)):
        raise CleanplateError(
            f"{state.get_label(name)} is empty, and the job needs it: give a path"
        )
    return str(path)
