"""Cleanplate's entry in Nuke's toolbar. Nuke runs this file when its directory is on NUKE_PATH."""

from functools import partial
from typing import Any

import nuke  # type: ignore[import-not-found]

# Nuke names an OpenFX node by its identifier and major version.
SEGMENT_CLASS = "OFXorg.cleanplate.Segment_v1"
REMOVE_CLASS = "OFXorg.cleanplate.Remove_v1"


def create_node(class_name: str) -> Any:
    try:
        return nuke.createNode(class_name)
    except RuntimeError:  # some versions register the identifier only in lower case
        return nuke.createNode(f"OFX{class_name[3:].lower()}")


def create_connected_nodes() -> None:
    """Add both nodes below the selected plate, with Segment feeding Remove's Matte."""
    segment, remove = create_node(SEGMENT_CLASS), create_node(REMOVE_CLASS)
    if segment.input(0) is not None:
        remove.setInput(0, segment.input(0))
        remove.setInput(1, segment)


menu = nuke.menu("Nodes").addMenu("Cleanplate")
menu.addCommand("Segment", partial(create_node, SEGMENT_CLASS))
menu.addCommand("Remove", partial(create_node, REMOVE_CLASS))
menu.addCommand("Segment and Remove", create_connected_nodes)
