"""Build a node and its execution context, in the same way for every interface."""

import os
from typing import TYPE_CHECKING, Literal, overload

import cv2

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.storage.solve import Solve
from cleanplate.plugin.controls import ControlValues
from cleanplate.plugin.nodes.inputs import NodeInputs
from cleanplate.plugin.nodes.remove import RemoveNode

if TYPE_CHECKING:
    from cleanplate.plugin.nodes.segment import SegmentNode

type AnyNode = RemoveNode | SegmentNode


def create_context(values: ControlValues) -> ExecutionContext:
    """Return a context for the `threads` and `device` controls. The caller adds its callbacks."""
    farm_limit = os.environ.get("OMP_NUM_THREADS", "")  # how most farms state a thread limit
    core_count = cv2.getNumberOfCPUs()  # respects CPU affinity and a container's quota
    default_count = min(core_count, (farm_limit.isdecimal() and int(farm_limit)) or core_count)
    return ExecutionContext(values["threads"] or default_count, values["device"])


@overload
def build_node(
    name: Literal["remove"],
    shot: Shot,
    inputs: NodeInputs,
    values: ControlValues,
    context: ExecutionContext,
) -> RemoveNode: ...
@overload
def build_node(
    name: Literal["segment"],
    shot: Shot,
    inputs: NodeInputs,
    values: ControlValues,
    context: ExecutionContext,
) -> "SegmentNode": ...
@overload
def build_node(
    name: str, shot: Shot, inputs: NodeInputs, values: ControlValues, context: ExecutionContext
) -> AnyNode: ...
def build_node(
    name: str, shot: Shot, inputs: NodeInputs, values: ControlValues, context: ExecutionContext
) -> AnyNode:
    """Return the node `name`, "remove" or "segment". It reads no pixel until it is used.

    `values` has every control of the node, and Segment's too for a removal from prompts.
    """
    if name == "remove":
        return RemoveNode(shot, inputs, values, context)
    from cleanplate.plugin.nodes.segment import SegmentNode  # slow to load

    return SegmentNode(shot, inputs, values, context)


def build_solved_node(solve: Solve, shot: Shot, values: ControlValues) -> AnyNode:
    """Return a node that only renders `solve`. The caller checks each plate against the solve."""
    values = values | {"solve": "", "range": None}
    node = build_node(solve.node, shot, NodeInputs(), values, ExecutionContext(1))
    node.adopt_solve(solve)
    return node
