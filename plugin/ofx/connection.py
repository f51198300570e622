"""The worker's end of a connection: the host's suites as remote calls to the shim."""

import os
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cleanplate.errors import Cancelled, CleanplateError
from cleanplate.plugin.ofx.protocol import (
    BUFFER_BYTES,
    MESSAGE,
    NUMBER_COUNT,
    Interruption,
    MessageLevel,
    Opcode,
    Readout,
    Status,
    ValueType,
)

READOUT_WIDTH_CHARACTERS = 52  # a host clips a longer line


class HostDisconnectedError(Exception):
    """The host destroyed the node, or exited."""


class Reply(NamedTuple):
    status: int
    numbers: tuple[float, ...]
    text: str


class Connection:
    """Two pipes for messages, and the shared memory that holds their payloads."""

    def __init__(self, read_descriptor: int, write_descriptor: int, memory: memoryview) -> None:
        self._read_descriptor, self._write_descriptor = read_descriptor, write_descriptor
        self.memory = memory

    def send_message(self, opcode: Opcode, numbers: Sequence[float], payload: bytes = b"") -> None:
        if len(payload) > BUFFER_BYTES - 2:  # the shim appends two terminators
            raise CleanplateError(f"the strokes exceed {BUFFER_BYTES >> 20} MB: delete some")
        self.memory[: len(payload)] = payload
        padding = [0] * (NUMBER_COUNT - len(numbers))
        try:
            os.write(self._write_descriptor, MESSAGE.pack(opcode, len(payload), *numbers, *padding))
        except OSError:
            raise HostDisconnectedError from None

    def receive_message(self) -> Reply:
        data = os.read(self._read_descriptor, MESSAGE.size)
        if len(data) < MESSAGE.size:
            raise HostDisconnectedError
        status, payload_bytes, *numbers = MESSAGE.unpack(data)
        text = str(self.memory[:payload_bytes], "utf-8", "surrogateescape")
        return Reply(status, tuple(numbers), text)


class Call:
    """One OpenFX action, usable from any thread. After it ends, every request raises Cancelled.

    The `owner` of a property is "host", "effect", "action" or the name of a clip.
    """

    def __init__(self, connection: Connection) -> None:
        """Block until the shim forwards the next action."""
        self._connection, self._lock = connection, threading.RLock()
        _, numbers, self.action = connection.receive_message()
        self.downstream_check_id, self.edit_count = numbers[0], int(numbers[1])
        self.interruption = Interruption(int(numbers[2]))
        self.is_render = self.action == "OfxImageEffectActionRender"
        self.is_cancelled = False
        self.progress = 0.0  # 0 to 1; sent to the host by poll_abort

    @contextmanager
    def lock_connection(self) -> Iterator[memoryview]:
        """Yield the shared memory, with exclusive use of it and of the shim's current image."""
        with self._lock:
            if self.is_cancelled:  # the next action may own the connection
                raise Cancelled
            yield self._connection.memory

    def send_request(self, opcode: Opcode, *numbers: float, payload: str | bytes = "") -> Reply:
        """Return the shim's reply. Raise Cancelled if the host has aborted the action."""
        data = payload.encode("utf-8", "surrogateescape") if isinstance(payload, str) else payload
        with self.lock_connection():
            self._connection.send_message(opcode, numbers, data)
            reply = self._connection.receive_message()
            if reply.status == Status.ABORTED:
                self.is_cancelled = True
                raise Cancelled
            return reply

    def end_action(self, status: Status) -> None:
        self.is_cancelled = True
        with self._lock:
            self._connection.send_message(Opcode.END_ACTION, [status])

    def poll_abort(self, is_solving: bool = False, progress_text: str = "") -> None:
        """Update the progress, and raise Cancelled if the action is aborted.

        If `is_solving`, Esc aborts it too, and so does an edit during a viewer's render.
        """
        self.send_request(Opcode.POLL_ABORT, self.progress, is_solving, payload=progress_text)

    def has_outdated_input(self) -> bool:
        """Return whether a fetch may have returned a preview that a Segment has since replaced."""
        return bool(self.send_request(Opcode.POLL_ABORT, self.progress).numbers[0])

    def set_progress_bar(self, label: str) -> None:
        """Open a progress bar, or close it if `label` is empty."""
        self.send_request(Opcode.SET_PROGRESS_BAR, payload=label)

    def get_string(self, owner: str, name: str) -> str:
        """Return a string property, or "" if the host lacks it."""
        payload = f"{owner}\0{name}"
        return self.send_request(Opcode.GET_PROPERTY, ValueType.STRING, payload=payload).text

    def get_bool(self, owner: str, name: str) -> bool:
        """Return whether an integer property exists and is not zero."""
        return any(self.get_numbers(owner, name, 1, ValueType.INT))

    def get_numbers(
        self, owner: str, name: str, count: int = 1, value_type: ValueType = ValueType.DOUBLE
    ) -> tuple[float, ...]:
        """Return the first `count` values of a numeric property, or () if the host lacks it."""
        payload = f"{owner}\0{name}"
        reply = self.send_request(Opcode.GET_PROPERTY, value_type, count, payload=payload)
        return () if reply.status else reply.numbers[:count]

    def get_parameter(self, name: str, value_type: ValueType) -> str | float | None:
        """Return a parameter's value, or None if this context does not define it."""
        reply = self.send_request(Opcode.GET_PARAMETER, value_type, payload=name)
        if reply.status == Status.TOO_LONG:
            raise CleanplateError(f"{name} exceeds {BUFFER_BYTES >> 20} MB: shorten it")
        if reply.status:
            return None
        return reply.text if value_type == ValueType.STRING else reply.numbers[0]

    def set_parameter(self, name: str, value: str | float) -> None:
        """Set a string or a double parameter. OpenFX forbids this in a render."""
        is_text = isinstance(value, str)
        numbers = [ValueType.STRING] if is_text else [ValueType.DOUBLE, float(value)]
        if self.send_request(Opcode.SET_PARAMETER, *numbers, payload=f"{name}\0{value}").status:
            raise CleanplateError(f"the host refused to change {name}: unlock the node")

    def set_undoable_parameter(self, label: str, name: str, text: str) -> None:
        """Set a string parameter, as an undo step that is named `label`."""
        self.send_request(Opcode.SET_UNDO_BLOCK, payload=label)
        self.set_parameter(name, text)
        self.send_request(Opcode.SET_UNDO_BLOCK)

    def set_readout(self, readout: Readout, text: str) -> None:
        lines = (textwrap.fill(line, READOUT_WIDTH_CHARACTERS) for line in text.splitlines())
        self.send_request(Opcode.SET_READOUT, readout, payload="\n".join(lines))

    def show_message(self, level: MessageLevel, text: str) -> None:
        self.send_request(Opcode.SHOW_MESSAGE, level, payload=text)

    def draw_lines(
        self, points: ArrayLike, colour: Sequence[float], width: float, is_pairs: bool = False
    ) -> None:
        """Draw through canonical `points`, or with `is_pairs` a segment between each two.

        `colour` is RGB, and `width` is in screen pixels.
        """
        payload = np.asarray(points, np.float64).tobytes()[: BUFFER_BYTES // 2]
        self.send_request(Opcode.DRAW_LINES, *colour, width, is_pairs, payload=payload)
