"""The wire protocol between the shim and the worker.

The numbers are fixed: a worker must be able to tell an outdated shim that it is outdated.
"""

import hashlib
import struct
from enum import IntEnum
from importlib import resources

BUFFER_BYTES = 16 << 20  # shared memory per connection, which limits the size of a payload
NUMBER_COUNT = 8
MESSAGE = struct.Struct(f"ii{NUMBER_COUNT}d")  # Message in shim.h: code, payload bytes, numbers


class ConnectionId(IntEnum):
    RENDER = 0
    INTERFACE = 1  # buttons and the overlay


class Opcode(IntEnum):
    """A request from the worker to the shim. requests.c gives the arguments of each."""

    END_ACTION = 0
    GET_PROPERTY = 1
    GET_PARAMETER = 2
    SET_PARAMETER = 3
    GET_REGION = 4
    FETCH_IMAGE = 5
    READ_ROWS = 6
    WRITE_ROWS = 7
    DRAW_LINES = 8
    SET_PROGRESS_BAR = 9
    POLL_ABORT = 10
    SHOW_MESSAGE = 11
    SET_UNDO_BLOCK = 12
    SET_READOUT = 13
    GO_TO_TIME = 14


class Readout(IntEnum):
    """A read-only parameter, which the shim sets as soon as OpenFX allows."""

    STATUS = 0
    OBJECTS = 1
    PREVIEW_REVISION = 2


class Interruption(IntEnum):
    """Why the shim ended the solve of a viewer's render, and now repeats the render."""

    NONE = 0
    STOPPED = 1  # by Esc or Cancel
    OUTDATED = 2  # by an edit, which the host applies once the render returns


class ValueType(IntEnum):
    STRING = 0
    INT = 1
    DOUBLE = 2


class MessageLevel(IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2


class Status(IntEnum):
    """OpenFX status codes, and negative ones that only the shim uses."""

    OK = 0
    FAILED = 1
    DEFAULT = 14
    ABORTED = -1
    UPSTREAM_FAILED = -2
    TOO_LONG = -3
    STOPPED = -4  # the node, or the one that renders a fetched image, was stopped by the artist


C_CONSTANTS = {
    "BUFFER_BYTES": BUFFER_BYTES,
    "CONNECTION_COUNT": len(ConnectionId),
    "CONNECTION_RENDER": ConnectionId.RENDER,
    "CONNECTION_INTERFACE": ConnectionId.INTERFACE,
    "OP_END_ACTION": Opcode.END_ACTION,
    "OP_GET_PROPERTY": Opcode.GET_PROPERTY,
    "OP_GET_PARAMETER": Opcode.GET_PARAMETER,
    "OP_SET_PARAMETER": Opcode.SET_PARAMETER,
    "OP_GET_REGION": Opcode.GET_REGION,
    "OP_FETCH_IMAGE": Opcode.FETCH_IMAGE,
    "OP_READ_ROWS": Opcode.READ_ROWS,
    "OP_WRITE_ROWS": Opcode.WRITE_ROWS,
    "OP_DRAW_LINES": Opcode.DRAW_LINES,
    "OP_SET_PROGRESS_BAR": Opcode.SET_PROGRESS_BAR,
    "OP_POLL_ABORT": Opcode.POLL_ABORT,
    "OP_SHOW_MESSAGE": Opcode.SHOW_MESSAGE,
    "OP_SET_UNDO_BLOCK": Opcode.SET_UNDO_BLOCK,
    "OP_SET_READOUT": Opcode.SET_READOUT,
    "OP_GO_TO_TIME": Opcode.GO_TO_TIME,
    "READOUT_COUNT": len(Readout),
    "READOUT_STATUS": Readout.STATUS,
    "READOUT_OBJECTS": Readout.OBJECTS,
    "READOUT_PREVIEW_REVISION": Readout.PREVIEW_REVISION,
    "INTERRUPTION_STOPPED": Interruption.STOPPED,
    "INTERRUPTION_OUTDATED": Interruption.OUTDATED,
    "TYPE_STRING": ValueType.STRING,
    "TYPE_INT": ValueType.INT,
    "TYPE_DOUBLE": ValueType.DOUBLE,
    "LEVEL_INFO": MessageLevel.INFO,
    "LEVEL_WARNING": MessageLevel.WARNING,
    "LEVEL_ERROR": MessageLevel.ERROR,
    "STATUS_ABORTED": Status.ABORTED,
    "STATUS_UPSTREAM_FAILED": Status.UPSTREAM_FAILED,
    "STATUS_TOO_LONG": Status.TOO_LONG,
    "STATUS_STOPPED": Status.STOPPED,
}


def compute_build_id() -> str:
    """Return a hash of the files that a bundle is built from, to detect an outdated bundle."""
    package = resources.files("cleanplate")
    directory = package / "plugin" / "ofx"
    c_names = sorted(file.name for file in directory.iterdir() if file.name.endswith((".c", ".h")))
    files = [directory / name for name in ("describe.py", "protocol.py", *c_names)]
    contents = b"".join(file.read_bytes() for file in (package / "plugin.json", *files))
    return hashlib.sha256(contents).hexdigest()[:16]
