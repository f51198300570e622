"""The process that serves one node. The shim starts it, and it exits when its pipes close."""

import mmap
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

from cleanplate.engine.opencv_state import disable_ipp
from cleanplate.errors import Cancelled, CleanplateError
from cleanplate.plugin.ofx import overlay, panel
from cleanplate.plugin.ofx.connection import Call, Connection, HostDisconnectedError
from cleanplate.plugin.ofx.host import OfxHost
from cleanplate.plugin.ofx.protocol import (
    BUFFER_BYTES,
    ConnectionId,
    Interruption,
    MessageLevel,
    Readout,
    Status,
    compute_build_id,
)
from cleanplate.plugin.session.host import SolveStoppedError
from cleanplate.plugin.session.session import Session

POLL_INTERVAL_SECONDS = 0.05
PROGRESS_DELAY_SECONDS = 0.3  # a solve that is found in the cache shows no progress
EXIT_TIMEOUT_SECONDS = 5  # for the engine to honour a cancellation after the host has exited


class Worker:
    """Dispatches the actions of both connections. The session runs on a single engine thread."""

    def __init__(self, node_name: str, build_id: str) -> None:
        self._node_name, self._is_bundle_current = node_name, build_id == compute_build_id()
        self._session, self._overlay = Session(), overlay.Overlay()
        self._executor = ThreadPoolExecutor(1, initializer=disable_ipp)
        self._running_call: Call | None = None

    def serve_connection(self, connection: Connection) -> None:
        """Handle actions until the host disconnects."""
        with suppress(HostDisconnectedError):
            while True:
                call = Call(connection)
                call.end_action(self._handle_call(call))

    def cancel_work(self) -> None:
        if self._running_call:
            self._running_call.is_cancelled = True
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _handle_call(self, call: Call) -> Status:
        """Run an action and return its status, showing any error in the host."""
        status = Status.FAILED
        try:
            is_handled = self._dispatch_action(OfxHost(call, self._node_name))
            return Status.OK if is_handled else Status.DEFAULT
        except Cancelled:
            return Status.FAILED if call.is_render else Status.OK
        except HostDisconnectedError:
            raise
        except CleanplateError as error:
            message = str(error)
            if isinstance(error, SolveStoppedError) and call.downstream_check_id:
                status = Status.STOPPED
        except MemoryError:
            message = "the machine is out of memory: close other jobs, or use quality draft"
        except Exception as error:
            traceback.print_exc()
            message = f"internal error ({error!r}): report it, with the host's log"
        if call.action.startswith("OfxInteract") and not call.action.endswith(("PenDown", "PenUp")):
            return Status.DEFAULT  # too frequent for a dialog; the next render shows it
        level = MessageLevel.ERROR if status == Status.FAILED else MessageLevel.WARNING
        with suppress(Cancelled):
            if call.is_render:
                call.set_readout(Readout.STATUS, f"Not solved: {message}")
            call.show_message(level, f"{self._node_name.title()}: {message}")
        return status

    def _dispatch_action(self, host: OfxHost) -> bool:
        """Run an action. Return False if the host should handle it instead."""
        call = host.call
        if not self._is_bundle_current:
            raise CleanplateError(
                "the OpenFX bundle is from another version: run `cleanplate install-ofx` again"
            )
        if call.action.startswith("OfxInteract"):
            return self._overlay.handle_action(host, self._session)
        if ocio_config := call.get_string("effect", "OfxImageEffectPropOCIOConfig"):
            os.environ["OCIO"] = ocio_config  # it defines the host's colour space names
        if call.interruption:  # not on the engine thread, which may still be ending its solve
            is_stopped = call.interruption == Interruption.STOPPED
            self._session.render_interrupted(host, host.get_render_request(), is_stopped)
            call.set_readout(Readout.STATUS, self._session.status)
        elif call.is_render:
            self._run_on_engine_thread(call, partial(self._render_frame, host))
        else:
            panel.handle_change(host, self._session, partial(self._run_on_engine_thread, call))
        return True

    def _render_frame(self, host: OfxHost) -> None:
        request = host.get_render_request()
        if self._session.is_analysis_deferred and not request.is_thumbnail:
            host.call.set_progress_bar(panel.ANALYSIS_LABEL)
        self._session.render_frame(host, request)
        if not request.is_thumbnail:
            host.call.set_readout(Readout.STATUS, self._session.status)
        if self._session.has_outdated_previews:
            host.call.set_readout(Readout.PREVIEW_REVISION, secrets.token_hex(4))
            self._session.has_outdated_previews = False

    def _run_on_engine_thread(self, call: Call, task: Callable[[], None]) -> None:
        """Wait for `task`. An abort raises Cancelled at once, while the engine stops later."""

        def run_task() -> None:
            self._running_call = call
            if call.is_cancelled:
                raise Cancelled
            task()

        future, start_time = self._executor.submit(run_task), time.monotonic()
        has_viewer = not call.get_bool("host", "OfxImageEffectHostPropIsBackground")
        while not wait([future], POLL_INTERVAL_SECONDS).done:
            with call.lock_connection():  # so that progress never replaces the render's warning
                running, log, text = self._running_call, self._session.running_log, ""
                if running and not running.is_cancelled:  # or the engine is ending an earlier solve
                    call.progress = running.progress
                    is_due = has_viewer and time.monotonic() - start_time > PROGRESS_DELAY_SECONDS
                    if log and log.is_shown and is_due:
                        name = self._node_name.title()
                        text = f"{name}: {call.progress:.0%}, {log.stage.lower()}"
                call.poll_abort(log is not None, text)
        future.result()


def run_worker(build_id: str, node_name: str, memory_name: str, *pipe_names: str) -> None:
    """Serve the shim until it disconnects.

    `memory_name` and `pipe_names` (read and write, for each connection) are inherited descriptors;
    on Windows, the name of a file mapping and inherited handles.
    """
    pipes, memory_bytes = [int(name) for name in pipe_names], len(ConnectionId) * BUFFER_BYTES
    if sys.platform == "win32":
        import msvcrt

        pipes = [msvcrt.open_osfhandle(handle, os.O_BINARY) for handle in pipes]
        memory = mmap.mmap(-1, memory_bytes, memory_name)
    else:
        memory = mmap.mmap(int(memory_name), memory_bytes)
        os.umask(os.umask(0) or 0o022)  # Resolve's is 0, which would make solves world-writable
    for pipe in pipes:
        os.set_inheritable(pipe, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C in the terminal is meant for the host
    worker, disconnected = Worker(node_name, build_id), threading.Event()

    def serve_connection(index: int) -> None:
        buffer = memoryview(memory)[index * BUFFER_BYTES : (index + 1) * BUFFER_BYTES]
        try:
            worker.serve_connection(Connection(pipes[2 * index], pipes[2 * index + 1], buffer))
        finally:
            disconnected.set()

    for index in ConnectionId:
        threading.Thread(target=serve_connection, args=[index], daemon=True).start()
    disconnected.wait()
    worker.cancel_work()
    watchdog = threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, [1])  # exit joins engine threads
    watchdog.daemon = True
    watchdog.start()
