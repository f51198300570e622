"""The command line. Nothing slow to load is imported until a command needs it."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cleanplate.errors import Cancelled, CleanplateError, explain_os_error
from cleanplate.plugin import process
from cleanplate.plugin.cli.console import Console


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Without `arguments` it owns the process."""
    if arguments is not None:
        return _run_command(arguments)
    process.configure_process()
    exit_status: list[int] = []
    atexit.register(_exit_immediately, exit_status)  # registered first, so it runs last
    exit_status.append(_run_command(sys.argv[1:]))
    return exit_status[0]


def _exit_immediately(exit_status: list[int]) -> None:
    """Skip the teardown of every library, which is a tenth of a short chunk's time."""
    if exit_status:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_status[0])


def _run_command(arguments: Sequence[str]) -> int:
    from cleanplate.plugin.cli.commands import COMMANDS
    from cleanplate.plugin.cli.options import parse_arguments

    console = Console()
    try:
        options = parse_arguments(arguments)
        console.progress_style = options.pop("progress", None) or console.progress_style
        with _handle_stop_signals(console):
            return COMMANDS[options["command"]](options, console) or 0
    except Cancelled:
        console.print_error("stopped: run the same command again to resume")
        return 128 + console.stop_signal
    except CleanplateError as error:
        console.print_error(str(error))
    except MemoryError:
        console.print_error("out of memory: give fewer --threads, or use a larger machine")
    except OSError as error:
        console.print_error(f"cannot use {error.filename or 'a file'}: {explain_os_error(error)}")
    finally:
        console.close_bar()
    return 1


@contextmanager
def _handle_stop_signals(console: Console) -> Iterator[None]:
    """Let files in progress finish at the first SIGINT or SIGTERM. A second ends the process."""

    def request_stop(signal_number: int, _: object) -> None:
        console.stop_signal = signal_number
        signal.signal(signal_number, signal.SIG_DFL)

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
