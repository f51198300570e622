"""Build the OpenFX bundle with Zig's C compiler, which PyPI provides for every platform."""

import os
import platform
import plistlib
import shutil
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from cleanplate.engine.storage.files import write_atomically
from cleanplate.errors import CleanplateError
from cleanplate.plugin.controls import load_manifest
from cleanplate.plugin.ofx import describe

BINARY_NAME = "Cleanplate.ofx"
# (system, machine): the bundle's architecture directory and Zig's target. glibc 2.17 is CentOS 7's;
# a host silently skips a plug-in that needs a newer glibc than its own.
TARGETS = {
    ("linux", "x86_64"): ("Linux-x86-64", "x86_64-linux-gnu.2.17"),
    ("linux", "aarch64"): ("Linux-aarch64", "aarch64-linux-gnu.2.17"),
    ("win32", "amd64"): ("Win64", "x86_64-windows-gnu"),
    ("darwin", "x86_64"): ("MacOS", "x86_64-macos.11.0"),
    ("darwin", "arm64"): ("MacOS", "aarch64-macos.11.0"),
}
SYSTEM_DIRECTORIES = {
    "linux": "/usr/OFX/Plugins",
    "darwin": "/Library/OFX/Plugins",
    "win32": r"C:\Program Files\Common Files\OFX\Plugins",
}


def install_bundle(directory: Path, system: tuple[str, str] | None = None) -> Path:
    """Build a bundle that runs this Python in `directory`, and return its path.

    `system` is a key of TARGETS; by default, this machine's.
    """
    system = system or (sys.platform, platform.machine().lower())
    if system not in TARGETS:
        raise CleanplateError(f"no OpenFX host runs on {' '.join(system)}: use the command line")
    architecture, target = TARGETS[system]
    bundle = directory.absolute() / f"{BINARY_NAME}.bundle"
    contents = bundle / "Contents"
    try:
        for name in architecture, "Resources":
            (contents / name).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=contents) as build_directory:
            binary = _compile_shim(Path(build_directory), target)
            # A copy, since on Windows a renamed file keeps the temporary directory's owner-only
            # ACL. Replacing the old file leaves it intact for a host that has loaded it.
            with write_atomically(contents / architecture / BINARY_NAME) as partial_path:
                shutil.copy(binary, partial_path)
        (contents / "Info.plist").write_bytes(_format_property_list())
        menu = resources.files("cleanplate.plugin.nuke") / "menu.py"
        (contents / "Resources" / "menu.py").write_bytes(menu.read_bytes())
    except OSError as error:
        raise CleanplateError(
            f"cannot write the bundle in {directory} ({error.strerror}): choose another directory"
        ) from None
    return bundle


def get_install_advice(bundle: Path) -> str:
    """Return instructions for making hosts find `bundle`."""
    return (
        f"Nuke, Natron, Resolve and Flame find the nodes when OFX_PLUGIN_PATH has {bundle.parent}\n"
        f"or when {bundle.name} is copied into {SYSTEM_DIRECTORIES[sys.platform]}.\n"
        f"For Nuke's toolbar, add {bundle / 'Contents' / 'Resources'} to NUKE_PATH.\n"
        f"The nodes run the Python at {sys.executable}; CLEANPLATE_PYTHON overrides it."
    )


def _compile_shim(build_directory: Path, target: str) -> Path:
    """Compile the C sources for a Zig `target`, and return the shared library's path."""
    constants = describe.generate_constants_header(sys.executable)
    (build_directory / "constants.h").write_text(constants, "ascii")
    (build_directory / "nodes.h").write_text(describe.generate_nodes_header(), "ascii")
    sources, binary = sorted(Path(__file__).parent.glob("*.c")), build_directory / BINARY_NAME
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-std=gnu11", "-O2", "-s"]
    command += ["-shared", "-fvisibility=hidden", "-Wall", "-Werror", "-I", str(build_directory)]
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(build_directory / "cache")}
    if not os.access(Path.home(), os.W_OK):
        environment["ZIG_GLOBAL_CACHE_DIR"] = str(build_directory / "cache")
    result = subprocess.run(
        [*command, *sources, "-o", binary],
        capture_output=True,
        text=True,
        errors="replace",
        env=environment,
    )
    if result.returncode:
        reason = " ".join(result.stderr.split())[:400]
        raise CleanplateError(f"the OpenFX shim did not compile ({reason}): run install.py again")
    return binary


def _format_property_list() -> bytes:
    return plistlib.dumps(
        {
            "CFBundleExecutable": BINARY_NAME,
            "CFBundleIdentifier": "org.cleanplate",
            "CFBundlePackageType": "BNDL",
            "CFBundleInfoDictionaryVersion": "6.0",
            "CFBundleVersion": str(load_manifest()["version"]),
            "CFBundleDevelopmentRegion": "English",
        }
    )
