"""Count the kernel launches and the transfers of a cold removal, for each frame.

python -m benchmarks.speed.device_calls PLATE MATTE [any other option of `remove` but -o]

The counts are the same on every device. The largest are listed by the function that asks for them.
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common.measure import print_row
from cleanplate.cl_kernels.device import Device
from cleanplate.plugin import cli

KINDS = {
    "launch_kernel": "launches",
    "launch_work_groups": "launches",
    "upload_array": "uploads",
    "download_array": "downloads",
}
LISTED_COUNT = 20


def count_calls(method_name, calls):
    """Make each call of a method of Device append its kind and its caller to `calls`."""
    method = getattr(Device, method_name)

    def call_method(*arguments, **keywords):
        calls.append((KINDS[method_name], sys._getframe(1).f_code.co_qualname))
        return method(*arguments, **keywords)

    setattr(Device, method_name, call_method)


def main():
    plate, matte, *options = sys.argv[1:]
    calls = []
    for method_name in KINDS:
        count_calls(method_name, calls)
    with tempfile.TemporaryDirectory() as name:
        os.environ["CLEANPLATE_CACHE"], output = f"{name}/cache", Path(name, "out")
        if cli.main(["remove", plate, "--matte", matte, *options, "-o", str(output)]):
            sys.exit(1)
        frame_count = len(list(output.iterdir()))
    totals = Counter(kind for kind, _ in calls)
    print_row("per frame", {kind: count / frame_count for kind, count in totals.items()}, ".1f")
    for (kind, caller), count in Counter(calls).most_common(LISTED_COUNT):
        print(f"{count / frame_count:6.1f} {kind:9} {caller}")


if __name__ == "__main__":
    main()
