"""The worker's entry point: `python -I -m cleanplate.plugin.ofx BUILD_ID NODE MEMORY PIPE...`."""

import atexit
import os
import sys

from cleanplate.plugin import process

if sys.platform != "win32":  # close the host's leaked descriptors before any import opens one
    os.closerange(int(sys.argv[-1]) + 1, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
process.configure_process()
# The first handler runs last. It skips the teardown of libraries, which the host would wait for.
atexit.register(os._exit, 0)

from cleanplate.plugin.ofx.worker import run_worker  # noqa: E402

run_worker(*sys.argv[1:])
