"""Edit Segment's `strokes` parameter, and list the objects in it."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from cleanplate.engine.image.shot import Shot
from cleanplate.engine.segment.prompts import Stroke
from cleanplate.errors import format_frames
from cleanplate.plugin.ofx.host import OfxHost
from cleanplate.plugin.ofx.protocol import Readout
from cleanplate.plugin.session.outlines import get_colour_name
from cleanplate.plugin.session.packed_strokes import (
    pack_drawing,
    read_display_strokes,
    unpack_drawing,
)
from cleanplate.plugin.session.state import NodeState
from cleanplate.plugin.strokes import Drawing, parse_strokes

_undo_block_results: set[int] = set()  # hashes of the values that an undo block has set


def list_objects(state: NodeState) -> dict[str, set[int]]:
    """Return the marked frames of each object, in the order that gives the objects' colours."""
    objects = {state["key_object"].strip(): set(state["key"])} if state["key"] else {}
    for stroke in read_display_strokes(state)[0]:
        objects.setdefault(stroke.object, set()).add(stroke.frame)
    return objects


def show_objects(host: OfxHost, state: NodeState) -> None:
    """Write the `object_list` readout."""
    objects = list_objects(state)
    lines = (
        f"{name} ({get_colour_name(name, list(objects))}): {format_frames(list(frames))}"
        for name, frames in objects.items()
    )
    host.call.set_readout(Readout.OBJECTS, "\n".join(lines))


def select_next_object(host: OfxHost) -> None:
    """Set the `object` control to the object that follows it in the list."""
    state = NodeState(host)
    names, current = list(list_objects(state)), state["object"].strip()
    if names:
        index = names.index(current) + 1 if current in names else 0
        host.call.set_parameter("object", names[index % len(names)])


def append_stroke(host: OfxHost, stroke: Stroke) -> None:
    """Add a stroke that the pen has drawn, as an undo step of its own.

    Natron merges consecutive undo blocks that set the same parameter, and also consecutive edits
    outside a block, but never one kind with the other. So there the two kinds alternate.
    """
    state = NodeState(host)
    strokes, shot = read_display_strokes(state)
    text = _pack_strokes([*strokes, stroke], shot)
    if host.is_natron and hash(state["strokes"]) in _undo_block_results:
        _undo_block_results.discard(hash(text))
        host.call.set_parameter("strokes", text)
    else:
        _undo_block_results.add(hash(text))
        host.call.set_undoable_parameter("Draw stroke", "strokes", text)
    show_objects(host, NodeState(host))


def edit_strokes(host: OfxHost, parameter: str) -> None:
    """Handle the `undo`, `clear` or `delete` button, or pack JSON that was put in `strokes`."""
    state = NodeState(host)
    drawing, object_name = unpack_drawing(state["strokes"]), state["object"].strip()
    if parameter == "strokes":
        host.call.set_parameter("strokes", pack_drawing(drawing))
        return
    if parameter == "delete":  # this must work with any plate, or none
        remaining = tuple(stroke for stroke in drawing.strokes if stroke.object != object_name)
        text = pack_drawing(replace(drawing, strokes=remaining))
    else:
        strokes, shot = read_display_strokes(state)
        indices = [index for index, stroke in enumerate(strokes) if stroke.frame == host.frame]
        own_indices = [index for index in indices if strokes[index].object == object_name]
        if not (deleted := indices[-1:] if parameter == "undo" else own_indices):
            return
        text = _pack_strokes([s for index, s in enumerate(strokes) if index not in deleted], shot)
    _undo_block_results.add(hash(text))
    label = state.get_label(parameter)
    if host.is_natron:  # a block for another parameter keeps this one apart from the last stroke's
        host.call.set_undoable_parameter(label, "revision", secrets.token_hex(4))
    host.call.set_undoable_parameter(label, "strokes", text)


def _pack_strokes(strokes: Sequence[Stroke], shot: Shot) -> str:
    document = Drawing.from_canvas(strokes, shot).to_document()
    return pack_drawing(parse_strokes(document))  # parsing validates the names
