"""The warnings of a solve, as lines for the user."""

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.remove.metadata import SolveWarnings
from cleanplate.errors import format_frames


def report_warnings(warnings: SolveWarnings, first_frame: int, context: ExecutionContext) -> None:
    """Send `context` one message for each kind of warning that has any frames.

    `warnings` holds indices into the shot. Adding `first_frame` gives the frame numbers to show.
    """
    if warnings.blank_indices:
        context.report_message(
            f"The plate is blank on {format_frames(warnings.blank_indices, first_frame)}, "
            "so no other frame is filled from there: if that is not intended, check the plate"
        )
    if warnings.suspect_matte_indices:
        frames = format_frames(warnings.suspect_matte_indices, first_frame)
        context.report_doubtful_frames([first_frame + i for i in warnings.suspect_matte_indices])
        context.report_message(
            f"The matte seems to miss all or part of the object on {frames}. "
            "It stays there and is not copied to other frames: correct the matte"
        )
