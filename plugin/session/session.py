"""One node's renders in a host: hold its solve, check it for staleness, and render from it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_dtype
from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.engine.review.findings import select_doubts
from cleanplate.engine.storage.solve import MissingRecordError, Solve
from cleanplate.plugin.controls import (
    ControlValues,
    describe_ineffective_controls,
    get_control_names,
)
from cleanplate.plugin.nodes.builder import AnyNode
from cleanplate.plugin.nodes.doubts import Doubts, attach_doubts, list_doubts
from cleanplate.plugin.nodes.remove import RemoveNode
from cleanplate.plugin.progress import ProgressEstimator
from cleanplate.plugin.session import nodes, status
from cleanplate.plugin.session.host import (
    FULL_SCALE,
    Host,
    HostImage,
    RenderRequest,
    Scale,
    SolveStoppedError,
)
from cleanplate.plugin.session.inputs import (
    HostInputs,
    InputChangedError,
    MissingImageError,
    pad_image,
)
from cleanplate.plugin.session.lock import Lock, PlateChangedError, get_mtime_ns, save_lock
from cleanplate.plugin.session.outlines import Outline, OutlineStore, outline_regions
from cleanplate.plugin.session.packed_strokes import read_display_strokes, unpack_drawing
from cleanplate.plugin.session.renderer import (
    AlphaRole,
    FrameRenderer,
    insert_mattes,
    render_resampled,
    set_alpha,
    trace_objects,
)
from cleanplate.plugin.session.staleness import STALENESS, CheckScheduler, CheckScope, create_check
from cleanplate.plugin.session.state import NodeState, scale_window

NO_PROMPT_MESSAGE = (
    "nothing is marked: draw round the object in the viewer, or mark a frame of Keys"
)
STOPPED_MESSAGE = "the solve was stopped: press Analyse, or change a control"
CHECK_PROGRESS_FRACTION = 0.05  # of the bar, for comparing the inputs with an earlier solve's
HATCH_PERIOD_PIXELS, HATCH_WIDTH_PIXELS = 12, 2  # of the lines over an unsolved thumbnail


class _Output(NamedTuple):
    image: Image  # RGBA
    data_window: Window  # in host space
    warning: str = ""


@dataclass
class _ActiveSolve:
    """A solve that is not locked, and everything that it was made from."""

    key: object
    scale: Scale  # it also serves every smaller one
    inputs: HostInputs
    edit_count: int  # the host's, when the inputs were last compared exactly
    log: nodes.SolveLog
    node: AnyNode | None = None  # this and `renderer` are None if the matte is empty
    renderer: FrameRenderer | None = None
    alpha_role: AlphaRole = AlphaRole.UNUSED
    empty_message: str = ""
    doubts: Doubts | None = None  # once it is reviewed
    regions: dict[int, list[Outline]] = field(default_factory=dict)  # of those, by frame
    proxies: dict[Scale, HostInputs] = field(default_factory=dict)

    def get_renderer(self) -> FrameRenderer:
        """Return the renderer, or raise EmptyMatteError."""
        if self.renderer is None:
            raise nodes.EmptyMatteError(self.empty_message)
        return self.renderer

    def select_frame(self, state: NodeState) -> "_SolvedFrame":
        """Return the current frame of `state`."""
        renderer, canvas = self.get_renderer(), self.inputs.canvas
        return _SolvedFrame(renderer, state.host.frame, canvas, self.scale, self.alpha_role)

    def get_inputs(self, state: NodeState) -> HostInputs:
        """Return the inputs at the render scale of `state`."""
        scale = state.host.scale
        if scale != self.scale and scale not in self.proxies:
            self.proxies[scale] = self.inputs.create_proxy(state)
        return self.proxies.get(scale, self.inputs)


class _SolvedFrame(NamedTuple):
    """One frame of an active or a locked solve."""

    renderer: FrameRenderer
    frame: int  # in the solve's numbering
    canvas: Window  # in host space, at `scale`
    scale: Scale
    alpha_role: AlphaRole


class _DraftError(Exception):
    """A solve is needed for a render that the host is about to replace."""


@dataclass
class _CachedOutput:
    """The last output, for its remaining tiles or for a second fetch by a node downstream."""

    key: object
    output: _Output
    written_windows: list[Window]
    creation_time: float

    def is_reusable(self, window: Window) -> bool:
        is_new_tile = all((window & written).is_empty for written in self.written_windows)
        age_seconds = time.monotonic() - self.creation_time
        return is_new_tile and age_seconds < STALENESS.scrub_interval_seconds


class Session:
    """The state of one node between actions.

    Another thread may read its public attributes, and ask for the doubtful frames and regions.
    """

    def __init__(self) -> None:
        self.is_analysis_deferred = False  # if set, the next render checks the whole shot
        self.pending_lock_directory: Path | None = None  # the next full-size render saves there
        self.status = ""  # the status line after the last action
        self.has_outdated_previews = False  # in the host's cache; the caller resets it
        self.running_log: nodes.SolveLog | None = None  # while it solves
        self.outlines = OutlineStore()  # by NodeState.frame_key
        self._scheduler = CheckScheduler()
        self._check = create_check(CheckScope.SHOT)  # of the current action
        self._request = RenderRequest(EMPTY_WINDOW)  # likewise
        self._is_final_render = self._should_review = False  # likewise
        self._stopped_values: ControlValues | None = None  # the controls that it must not solve
        self._has_solved = False
        self._has_previews = False  # since the last solve
        self._active: _ActiveSolve | None = None
        self._lock: Lock | None = None
        self._cached_output: _CachedOutput | None = None

    def render_interrupted(self, host: Host, request: RenderRequest, is_stopped: bool) -> None:
        """Write the plate for a viewer whose solve was ended. Any thread may call this.

        With `is_stopped`, no solve starts until Analyse or until a control changes. A host caches
        the plate that its viewer gets meanwhile, and drops it at those same events.
        """
        state = NodeState(host)
        output = self._pass_through(state, is_placeholder=True)
        host.write_output(output.image, output.data_window, request.window)
        self.status = f"Not solved: {STOPPED_MESSAGE}" if is_stopped else "Not solved"
        if is_stopped:
            self._stopped_values = _get_full_size_values(state)
            host.report_warning(STOPPED_MESSAGE)

    def render_frame(self, host: Host, request: RenderRequest) -> None:
        """Write `request.window` of the host's current frame, solving the shot if necessary."""
        state, window, is_upstream = NodeState(host), request.window, bool(host.downstream_check_id)
        self._request = request
        if request.is_thumbnail:
            output = self._render_thumbnail(state)
            host.write_output(output.image, output.data_window, window)
            return
        key = host.frame, state.values, host.scale, host.downstream_check_id, host.edit_count
        self._check = self._scheduler.choose_check(host, request)
        self._is_final_render = not (request.is_interactive or is_upstream)
        self._should_review = self.is_analysis_deferred
        if self.is_analysis_deferred:
            self._stopped_values = None
            self._check, self.is_analysis_deferred = create_check(CheckScope.SHOT), False
        cached, self._cached_output = self._cached_output, None
        if not (cached and cached.key == key and (is_upstream or cached.is_reusable(window))):
            cached = _CachedOutput(key, self._render_or_explain(state), [], time.monotonic())
        image, data_window, warning = cached.output
        host.write_output(image, data_window, window)
        if warning:
            host.report_warning(warning)
        cached.written_windows.append(window)
        self._scheduler.record_render(host, request)
        if is_upstream or window & data_window != data_window:
            self._cached_output = cached

    def analyse_shot(self, state: NodeState) -> None:
        """Check the whole shot, solve it if it is stale, and find its doubtful frames."""
        self._check, self._request = create_check(CheckScope.SHOT), RenderRequest(EMPTY_WINDOW)
        self._is_final_render, self._should_review, self._stopped_values = False, True, None
        self._cached_output = None
        self._update_solve(state, None)

    def render_paint_frame(self, state: NodeState) -> tuple[int, Image, Image]:
        """Analyse the shot. Return the best frame to paint, its result, and its missing area."""
        self.analyse_shot(state)
        active = self._active
        assert active is not None and isinstance(active.node, RemoveNode)
        frame, role = active.node.select_paint_frame(None), active.alpha_role
        source = _pad_source(
            state, active.inputs.fetch_frame("Source", frame, 4), active.inputs.canvas
        )
        image, mask = (
            active.get_renderer().render_frame(
                frame, source.copy(), role, state.values | {"view": view}
            )
            for view in ("result", "missing")
        )
        return frame, image[..., : 4 if role == AlphaRole.TRANSPARENCY else 3], mask[..., :1]

    def lock_solve(self, state: NodeState, directory: Path) -> None:
        """Save in `directory` the solve that the last action used."""
        active = self._active
        assert active is not None
        solve = attach_doubts(active.get_renderer().solve, active.doubts or {})
        plate_frames = state.host.input_format.frames
        save_lock(solve, directory, active.inputs.canvas, active.alpha_role, plate_frames)
        self.pending_lock_directory = None
        self.find_lock(state)

    def get_doubtful_frames(self, state: NodeState) -> list[int] | None:
        """Return the doubtful frames in order, or None if the shot must be analysed first."""
        if (
            (directory := state.get_path("solve"))
            and self._lock
            and self._lock.is_current(directory)
        ):
            return self._lock.doubtful_frames
        active = self._get_active_solve(state)
        if not active or active.doubts is None or active.edit_count != state.host.edit_count:
            return None
        return list(active.doubts)

    def get_doubtful_regions(self, state: NodeState) -> list[Outline]:
        """Return a box round what is doubtful on the current frame, once the shot is analysed."""
        active = self._active
        is_current = active and self.get_doubtful_frames(state) is not None
        return active.regions.get(state.host.frame, []) if active and is_current else []

    def find_lock(self, state: NodeState) -> Lock | None:
        """Return the lock in the directory that `solve` names, if a solve is saved there."""
        directory = state.get_path("solve")
        if not (directory and self._lock and self._lock.is_current(directory)):
            solve = Solve.open_saved(directory) if directory else None
            self._lock = Lock(solve, state) if solve else None
        if self._lock:
            self.status = status.describe_lock(self._lock.solve, self._lock.doubtful_frames)
        return self._lock

    def _render_or_explain(self, state: NodeState) -> _Output:
        """Return the output. A viewer gets the plate and a hint while there is nothing to solve."""
        request, is_upstream = self._request, bool(state.host.downstream_check_id)
        try:
            return self._render_output(state, request.is_interactive and not is_upstream)
        except _DraftError:
            return self._pass_through(state, is_placeholder=True)
        except (nodes.EmptyMatteError, SolveStoppedError) as error:
            is_stopped = isinstance(error, SolveStoppedError)
            self.status = f"Not solved: {error}"
            if not (request.is_interactive or request.may_be_viewer) or (
                is_stopped and is_upstream
            ):
                raise
            return self._pass_through(state, is_placeholder=True)._replace(warning=str(error))

    def _render_output(self, state: NodeState, is_viewer: bool) -> _Output:
        host, lock = state.host, self.find_lock(state)
        if host.frame not in host.input_format.frames:
            return self._pass_through(state)
        if lock and (output := self._render_locked(state, lock)):
            return output
        if host.frame not in state.shot_frames:
            return self._pass_through(state)
        directory = None if lock or state.is_proxy else state.get_path("solve")
        if directory != self.pending_lock_directory:
            directory = None
        if host.node_name == "segment" and (
            output := self._render_preview(state, is_viewer and not (directory or lock))
        ):
            return output
        if directory:
            self._check, self._should_review = create_check(CheckScope.SHOT), True
        try:
            output = self._render_solved(state)
        except MissingRecordError:  # the cache was cleared
            self._active = None
            output = self._render_solved(state)
        if directory:
            self.lock_solve(state, directory)
        return output

    def _render_solved(self, state: NodeState) -> _Output:
        active, source = self._update_solve(state, state.host.frame)
        assert source is not None
        canvas = active.get_inputs(state).canvas
        output = self._render_at_scale(state, active.select_frame(state), source, canvas)
        return output._replace(warning="\n".join(active.log.warnings))

    def _update_solve(
        self, state: NodeState, frame: int | None
    ) -> tuple[_ActiveSolve, HostImage | None]:
        """Return a solve that passes the current check, and Source as RGBA at `frame`, if any."""
        active, start_time, source = self._get_active_solve(state), time.monotonic(), None
        if active:
            try:
                source = self._run_check(state, active, frame)
            except InputChangedError:
                active = None
        check_seconds = time.monotonic() - start_time
        if active is None:
            active = self._solve_shot(state)
            source = None if frame is None else active.inputs.fetch_frame("Source", frame, 4)
        self._scheduler.record_check(self._check, state.host, self._is_final_render, check_seconds)
        self._extend_solve(state, active)
        solve = active.get_renderer().solve
        is_due = self._should_review and active.scale == state.host.scale
        if active.doubts is None and (is_due or solve.node == "segment"):  # Segment's costs nothing
            self._review_solve(active)
        notes = describe_ineffective_controls(state.host.node_name, state.values)
        self.status = status.describe_solve(
            solve, active.scale, active.doubts, active.log.statuses + notes
        )
        return active, source

    def _get_active_solve(self, state: NodeState) -> _ActiveSolve | None:
        """Return the active solve, if it has these controls and input formats, and this scale.

        A whole solve serves a smaller scale too, until the host signals an edit,
        which a proxy may not show.
        """
        active, host = self._active, state.host
        if not active or active.key != _build_solve_key(state):
            return None
        is_whole = not (active.renderer and active.renderer.solve.unsolved_frames)
        is_smaller = is_whole and all(np.less_equal(host.scale, active.scale))
        is_usable = host.scale == active.scale or (
            is_smaller and host.edit_count == active.edit_count
        )
        return active if is_usable else None

    def _run_check(
        self, state: NodeState, active: _ActiveSolve, frame: int | None
    ) -> HostImage | None:
        """Return Source at `frame`, if any. Raise InputChangedError if `active` is stale."""
        host, inputs, check = state.host, active.get_inputs(state), self._check
        inputs.state, inputs.check_id = state, check.id
        is_partial = check.scope in (CheckScope.SCRUB, CheckScope.VIEW)
        solve = active.renderer.solve if active.renderer and is_partial else None
        source_frames = _get_source_frames(state, solve) if solve else ()
        selected = check.select_frames(list(inputs.frame_hashes), host.frame, source_frames)
        for index, input_frame in enumerate(selected):
            host.report_progress(CHECK_PROGRESS_FRACTION * index / len(selected))
            if input_frame != ("Source", frame):
                inputs.fetch_frame(*input_frame)
        if check.scope == CheckScope.SHOT:
            active.edit_count = host.edit_count
        return None if frame is None else inputs.fetch_frame("Source", frame, 4)

    def _solve_shot(self, state: NodeState) -> _ActiveSolve:
        host = state.host
        self._check_may_solve(state)
        self._active = self._stopped_values = None
        if self._check.scope != CheckScope.SHOT:
            self._check = create_check(CheckScope.SHOT)
        log = nodes.SolveLog(self._create_estimator(state))
        inputs = HostInputs(state, self._check.id, self._is_final_render)
        active = _ActiveSolve(_build_solve_key(state), host.scale, inputs, host.edit_count, log)
        with self._show_progress(log):
            try:
                node, active.alpha_role = nodes.build_host_node(
                    inputs, nodes.create_host_context(inputs, log)
                )
                solve, active.node = node.get_solve(self._select_frames(state)), node
                active.renderer = FrameRenderer(solve, node.shot, state.values)
                self._has_solved = True
            except nodes.EmptyMatteError as error:
                active.empty_message = str(error)
        self.has_outdated_previews, self._has_previews = self._has_previews, False
        self._active = active
        return active

    def _check_may_solve(self, state: NodeState) -> None:
        if self._stopped_values == _get_full_size_values(state):
            raise SolveStoppedError(STOPPED_MESSAGE)
        if self._request.is_draft and not state.host.downstream_check_id:
            raise _DraftError

    def _select_frames(self, state: NodeState) -> Sequence[int]:
        """Return the frames to solve: after an edit, a viewer waits only for its own."""
        is_viewer = self._request.is_interactive and not state.host.downstream_check_id
        is_partial = is_viewer and self._has_solved and not self._should_review
        return [state.host.frame] if is_partial else state.shot_frames

    def _extend_solve(self, state: NodeState, active: _ActiveSolve) -> None:
        """Solve the frames that this action needs and a partial solve lacks."""
        frames, node = self._select_frames(state), active.node
        if node is None or active.get_renderer().solve.unsolved_frames.isdisjoint(frames):
            return
        self._check_may_solve(state)
        self._active, active.log.progress = None, self._create_estimator(state)  # if it fails
        with self._show_progress(active.log):
            active.renderer = FrameRenderer(node.get_solve(frames), node.shot, state.values)
        self._active = active

    def _review_solve(self, active: _ActiveSolve) -> None:
        """Record the frames that the checks doubt, and the regions."""
        assert active.node is not None
        if "review" not in active.log.progress.parts:
            active.log.progress = ProgressEstimator(["review"])
        with self._show_progress(active.log):
            findings = active.node.review_frames(active.node.shot.frames)
        active.doubts = list_doubts(findings)
        for frame in active.doubts:
            regions = (finding.region for finding in select_doubts(findings[frame]).values())
            outline = outline_regions(regions)
            active.regions[frame] = [outline.move_to_host(active.inputs.canvas, active.scale)]

    def _create_estimator(self, state: NodeState) -> ProgressEstimator:
        has_review = self._should_review and state.host.node_name == "remove"
        return ProgressEstimator([state.host.node_name, *["review"] * has_review])

    @contextmanager
    def _show_progress(self, log: nodes.SolveLog) -> Iterator[None]:
        self.running_log = log
        try:
            yield
        finally:
            self.running_log = None

    def _fetch_source(self, state: NodeState) -> HostImage:
        host = state.host
        window = scale_window(host.get_plate_window(host.frame), host.scale)
        return host.fetch_image("Source", host.frame, window, self._check.id, 4)

    def _pass_through(self, state: NodeState, is_placeholder: bool = False) -> _Output:
        """Return the current frame with an empty matte. A placeholder reads only Source."""
        host, source = state.host, self._fetch_source(state)
        if source.pixels is None and host.frame not in host.input_format.frames:
            return _Output(np.zeros((0, 0, 4), np.float32), EMPTY_WINDOW)
        image = _pad_source(state, source, source.data_window)
        if host.node_name == "segment":
            set_alpha(image, 0)
        elif state["view"] != "result":
            image[:] = 0
        elif not (image[..., 3] == convert_to_dtype(np.array(1.0), image.dtype)).all() and (
            is_placeholder or self._get_alpha_role(state).is_matte
        ):
            set_alpha(image, 1)
        return _Output(image, source.data_window)

    def _get_alpha_role(self, state: NodeState) -> AlphaRole:
        """Return the role of Source's alpha in Remove, without solving."""
        if self._lock:
            return self._lock.get_alpha_role(state)
        if (active := self._get_active_solve(state)) and active.renderer:
            return active.alpha_role
        inputs = HostInputs(state, self._check.id)
        return nodes.classify_source_alpha(inputs, nodes.open_mattes(inputs).get("matte"))

    def _render_preview(self, state: NodeState, is_viewer: bool) -> _Output | None:
        """Return Segment's output while the artist draws, or None if the shot must be tracked."""
        frame = state.host.frame
        is_trained = state["model"] != "sam2"  # on all marked frames together, so it has no preview
        has_prompts = state["key"] or unpack_drawing(state["strokes"]).strokes
        if not (has_prompts or (is_trained and state["trained"])):
            raise nodes.EmptyMatteError(NO_PROMPT_MESSAGE)
        if not is_viewer or is_trained or self._should_review or self._get_active_solve(state):
            return None
        inputs = HostInputs(state, self._check.id)
        log = nodes.SolveLog(ProgressEstimator([]), is_shown=False)
        context = nodes.create_host_context(inputs, log)
        node = nodes.build_segment_node(inputs, context)
        prompts = node.prompts.drop_effect_strokes()
        if not all(prompts.select_prompts(name, frame).items for name in node.selected_names):
            return None
        with self._show_progress(log):
            mattes, source = node.preview_mattes(frame), self._fetch_source(state)
        image = _pad_source(state, source, inputs.canvas)
        outlines = trace_objects(mattes, node.object_names)
        self._store_outlines(state, outlines, inputs.canvas, state.host.scale)
        self.status = "Not solved: this is a preview. Go to another frame, or press Analyse"
        self._has_previews = True
        return _crop_output(insert_mattes(image, mattes), inputs.canvas, source.data_window)

    def _render_locked(self, state: NodeState, lock: Lock) -> _Output | None:
        """Return the current frame from `lock`, or None if that does not include it."""
        if state.is_proxy:
            return self._render_locked_proxy(state, lock)
        source = self._fetch_source(state)
        frame = lock.match_frame(state, _pad_source(state, source, lock.canvas), self._check.id)
        if frame is None:
            return None
        if source.data_window & lock.canvas != source.data_window:
            raise PlateChangedError(state.host.frame, lock.directory)
        return self._render_at_scale(state, _select_frame(state, lock, frame), source, lock.canvas)

    def _render_locked_proxy(self, state: NodeState, lock: Lock) -> _Output | None:
        """Return the frame of `lock` that has the current frame's number, if any, unverified."""
        frame = lock.map_frame(state.host.frame)
        if frame is None:
            return None
        source, canvas = self._fetch_source(state), scale_window(lock.canvas, state.host.scale)
        return self._render_at_scale(state, _select_frame(state, lock, frame), source, canvas)

    def _render_at_scale(
        self, state: NodeState, target: _SolvedFrame, source: HostImage, canvas: Window
    ) -> _Output:
        """Render `target` over `source`. That and `canvas` are at the host's render scale."""
        image = _pad_source(state, source, canvas)
        outlines: list[Outline] | None = [] if self._request.has_overlay else None

        def render_image(plate: Image) -> Image:
            return target.renderer.render_frame(
                target.frame, plate, target.alpha_role, state.values, outlines
            )

        if state.host.scale == target.scale:
            image = render_image(image)
        else:
            is_fill = state.host.node_name == "remove" and state["view"] == "result"
            image = render_resampled(image, target.canvas, render_image, is_fill)
        if outlines:
            self._store_outlines(state, outlines, target.canvas, target.scale)
        return _crop_output(image, canvas, source.data_window & canvas)

    def _store_outlines(
        self, state: NodeState, outlines: Sequence[Outline], canvas: Window, scale: Scale
    ) -> None:
        moved = [outline.move_to_host(canvas, scale) for outline in outlines]
        self.outlines.set_outlines(state.frame_key, moved)

    def _render_thumbnail(self, state: NodeState) -> _Output:
        """Return a locked or a solved frame, unverified, or else the hatched plate. Never solve."""
        self._check = create_check(CheckScope.FRAME)
        if (lock := self.find_lock(state)) and (output := self._render_locked_proxy(state, lock)):
            return output
        active = self._get_active_solve(state)
        if active and active.renderer and state.host.frame in active.renderer.solve.frames:
            source, canvas = self._fetch_source(state), active.get_inputs(state).canvas
            with suppress(MissingRecordError):
                return self._render_at_scale(state, active.select_frame(state), source, canvas)
        output = self._pass_through(state, is_placeholder=True)
        rows, columns = np.indices(output.data_window.shape)
        hatch: Mask = (rows + columns) % HATCH_PERIOD_PIXELS < HATCH_WIDTH_PIXELS
        output.image[hatch, :3] = convert_to_dtype(np.array(0.5), output.image.dtype)
        return output


def _build_solve_key(state: NodeState) -> object:
    """Return everything that a solve depends on, except the scale and the pixels of its inputs."""
    host = state.host
    names = get_control_names(host.node_name, "solve", "range", "machine")
    values = {name: state[name] for name in state.values if name in names}
    return values, list(map(get_mtime_ns, state.model_paths)), host.input_format


def _get_full_size_values(state: NodeState) -> ControlValues:
    return {name: state[name] for name in state.values}


def _select_frame(state: NodeState, lock: Lock, frame: int) -> _SolvedFrame:
    return _SolvedFrame(lock.renderer, frame, lock.canvas, FULL_SCALE, lock.get_alpha_role(state))


def _get_source_frames(state: NodeState, solve: Solve) -> set[int]:
    """Return the frames that the current frame's output depends on directly."""
    frame = state.host.frame
    if frame in solve.unsolved_frames:
        return set()
    if solve.node == "remove":
        indices = solve.read_record(frame)["sources"]
        return {*(solve.frames[index] for index in indices), *(state["clean"] or ())}
    stroke_frames = {stroke.frame for stroke in read_display_strokes(state)[0]}
    return {frame - 1, frame + 1, *stroke_frames, *(state["key"] or ())}


def _pad_source(state: NodeState, source: HostImage, window: Window) -> Image:
    if source.pixels is None:
        raise MissingImageError("Source", state.host.frame)
    return pad_image(source, window)


def _crop_output(image: Image, canvas: Window, data_window: Window) -> _Output:
    return _Output(image[data_window.get_slices_in(canvas)], data_window)
