"""Handle the buttons of a node's panel, and edits to its `strokes` parameter."""

import secrets
from collections.abc import Callable, Collection

import fileseq

from cleanplate.errors import CleanplateError
from cleanplate.plugin.ofx import strokes
from cleanplate.plugin.ofx.host import OfxHost
from cleanplate.plugin.ofx.protocol import MessageLevel, Readout
from cleanplate.plugin.session.session import Session
from cleanplate.plugin.session.staleness import CheckScope, create_check
from cleanplate.plugin.session.state import NodeState, scale_window

TaskRunner = Callable[[Callable[[], None]], None]  # runs a task on the engine thread, and waits
ANALYSIS_LABEL = "Analysing"


def handle_change(host: OfxHost, session: Session, run_task: TaskRunner) -> None:
    """Act on the parameter that an InstanceChanged action names."""
    name = host.call.get_string("action", "OfxPropName")
    if name in ("analyse", "lock"):
        _analyse_shot(host, session, run_task, should_lock=name == "lock")
    elif name == "unlock":
        session.pending_lock_directory = None
        # No undo block: Natron deadlocks if one changes the clip preferences.
        host.call.set_parameter("solve", "")
    elif name.endswith("_marked"):
        _step_to_frame(host, _list_marked_frames(NodeState(host)), name.startswith("next"))
    elif name.endswith("_doubtful"):
        _step_to_doubt(host, session, run_task, name.startswith("next"))
    elif name == "next_object":
        strokes.select_next_object(host)
    elif name.startswith("mark_"):
        _toggle_frame(host, name.removeprefix("mark_"))
    elif name == "export_paint":
        _export_paint_frame(host, session, run_task)
    elif name == "export":
        from cleanplate.plugin.session.export import export_job

        path = export_job(NodeState(host))
        message = f"Wrote {path}, for `cleanplate run` or `cleanplate farm`."
        host.call.show_message(MessageLevel.INFO, message)
    else:
        strokes.edit_strokes(host, name)


def _toggle_frame(host: OfxHost, control_name: str) -> None:
    """Add the current frame to a control of type `frames`, or remove it."""
    state = NodeState(host)
    frames = set(state[control_name] or ()) ^ {host.frame}
    if host.frame in frames:
        state.check_plate_frame()
    text = fileseq.FrameSet.framesToFrameRange(sorted(frames))
    host.call.set_undoable_parameter(f"Mark {control_name}", control_name, text)


def _list_marked_frames(state: NodeState) -> set[int]:
    if state.host.node_name == "remove":
        return set(state["clean"] or ())
    return {frame for frames in strokes.list_objects(state).values() for frame in frames}


def _step_to_frame(host: OfxHost, frames: Collection[int], is_forward: bool) -> None:
    """Go to the nearest of `frames` in one direction, continuing from the other end."""
    sign = 1 if is_forward else -1
    if frames:
        host.go_to_frame(min(frames, key=lambda n: (sign * (n - host.frame) <= 0, sign * n)))


def _step_to_doubt(host: OfxHost, session: Session, run_task: TaskRunner, is_forward: bool) -> None:
    """Go to the first frame of a run of doubtful frames."""
    state = NodeState(host)
    if session.get_doubtful_frames(state) is None:
        _analyse_shot(host, session, run_task, should_lock=False)
    frames = set(session.get_doubtful_frames(state) or ())
    _step_to_frame(host, {frame for frame in frames if frame - 1 not in frames}, is_forward)


def _analyse_shot(host: OfxHost, session: Session, run_task: TaskRunner, should_lock: bool) -> None:
    state, call = NodeState(host), host.call
    directory = state.get_path("solve")
    if should_lock and not directory:
        raise CleanplateError(f"{state.get_label('solve')} is empty: name an empty directory")

    def run_analysis() -> None:
        lock = session.find_lock(state)
        if lock and (should_lock or set(state.shot_frames) <= set(lock.solve.frames)):
            return
        is_possible = not (should_lock and state.is_proxy) and _can_fetch_images(host)
        if is_possible:
            session.analyse_shot(state)
        if not is_possible or call.has_outdated_input():
            session.is_analysis_deferred = not state.is_proxy or not should_lock
            session.pending_lock_directory = directory if should_lock else None
            action = "full-size render locks" if should_lock else "render analyses"
            session.status = f"Waiting: the next {action} the shot"
        elif should_lock and directory:
            session.lock_solve(state, directory)

    call.set_progress_bar(ANALYSIS_LABEL)
    run_task(run_analysis)
    call.set_progress_bar("")
    call.set_parameter("revision", secrets.token_hex(4))  # invalidates the host's frame cache
    session.has_outdated_previews = False
    call.set_readout(Readout.STATUS, session.status)


def _export_paint_frame(host: OfxHost, session: Session, run_task: TaskRunner) -> None:
    from cleanplate.plugin.session.paint import export_paint_frame

    state, written = NodeState(host), []

    def write_frame() -> None:
        if not _can_fetch_images(host):
            raise CleanplateError(
                "this host gives no images to a button: run `cleanplate paint`, or render the "
                "frame that the status names with View at result and at missing"
            )
        written.append(export_paint_frame(session, state))

    host.call.set_progress_bar(ANALYSIS_LABEL)
    run_task(write_frame)
    host.call.set_progress_bar("")
    host.call.set_readout(Readout.STATUS, session.status)
    for frame, path in written:
        host.go_to_frame(frame)
        message = f"Wrote {path}. Paint it, connect it to Clean, and press Mark clean on {frame}."
        host.call.show_message(MessageLevel.INFO, message)


def _can_fetch_images(host: OfxHost) -> bool:
    """Return whether a fetch is repeatable. Outside a render, Resolve has returned garbage."""
    if "resolve" in host.application_name:
        return False
    frames = host.input_format.frames
    frame = host.frame if host.frame in frames else frames[0]
    window = scale_window(host.get_plate_window(frame), host.scale)
    check_id = create_check(CheckScope.FRAME).id
    first, second = (host.fetch_image("Source", frame, window, check_id, 0) for _ in range(2))
    return first.content_hash == second.content_hash and not first.is_missing
