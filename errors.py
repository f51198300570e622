"""The exceptions that end a job early."""

import errno
from itertools import groupby


class CleanplateError(Exception):
    """An error that the user can correct. The message is one line: the cause, then the fix."""


class MachineError(CleanplateError):
    """An error of this machine, not of the shot: a farm should retry the job on another."""


class Cancelled(Exception):
    """The host asked the job to stop. Finished work stays in the cache."""


def explain_os_error(error: OSError) -> str:
    """Return "cause: fix" for `error`, to follow the path in a CleanplateError's message."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "the disk is full: free some space, then run the job again"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{error.strerror}: change the permissions, or use another directory"
    return f"{error.strerror or error}: check the path and the disk"


def format_frames(indices: list[int], first_frame: int = 0) -> str:
    """Return text such as "frame 7" or "frames 3-5, 9". `indices` count from `first_frame`."""
    groups = groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    runs = [[first_frame + index for _, index in group] for _, group in groups]
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"frames {ranges}" if indices[1:] else f"frame {ranges}"
