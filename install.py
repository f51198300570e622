"""Install Cleanplate in .venv/: its packages, an OpenCL runtime, the models and the OpenFX bundle.

Start it with any Python from 3.6. It finds the version in .python-version, or downloads that with
uv. It needs no root, and outside this directory it changes only the user's caches. Run it again
after updating the source.
"""

# This file must run on Python 3.6, so its syntax is old and its generic annotations are quoted.

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
DOWNLOADED_PYTHONS = ROOT / ".python"  # beside .venv/, so that a farm that sees one sees both
SCRIPTS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON, CLEANPLATE = SCRIPTS / "python", SCRIPTS / "cleanplate"
PIP = PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check"
CPU_ONNX_RUNTIME, GPU_ONNX_RUNTIME = "onnxruntime", "onnxruntime-gpu"
TEST_WORKER_COUNT = 2

# Prints the interpreter's path if it is CPython argv[1], with a GIL, and can create a venv.
PYTHON_PROBE = """
import ensurepip, sys, sysconfig
version = sysconfig.get_python_version() + sysconfig.get_config_var("abi_thread")
if (sys.implementation.name, version) == ("cpython", sys.argv[1]):
    print(sys._base_executable)
"""
GPU_REQUIREMENT_QUERY = """
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["optional-dependencies"]["gpu"])
"""
CPU_REQUIREMENT_QUERY = """
from importlib.metadata import version
print("onnxruntime==" + version("onnxruntime"))
"""


class InstallError(Exception):
    """A step failed. The message is one line: the cause, then the fix."""


def main() -> None:
    options = parse_options()
    create_environment((ROOT / ".python-version").read_text("utf-8").strip())
    install_packages(options)
    weights = ["--weights", options.weights.absolute()] if options.weights else []
    run_step("Fetching the models and building the kernels", CLEANPLATE, "setup", *weights)
    run_step("Building the OpenFX bundle", CLEANPLATE, "install-ofx", ENVIRONMENT / "ofx")
    run_step("Checking the install", CLEANPLATE, "doctor")
    if options.demo:
        run_step("Running the demo", CLEANPLATE, "demo", "-o", ROOT / "demo")
    if options.test:
        run_step("Linting", SCRIPTS / "ruff", "check", ".")
        run_step("Checking the format", SCRIPTS / "ruff", "format", "--check", ".")
        run_step("Checking the import contracts", SCRIPTS / "lint-imports")
        run_step("Checking the types", SCRIPTS / "mypy", "-p", "cleanplate")
        # Each file stays on one worker, so that its module-scoped fixtures are built once.
        run_step("Testing", SCRIPTS / "pytest", "-n", TEST_WORKER_COUNT, "--dist", "loadfile")
    print(f"\nDone. The command is {CLEANPLATE}")


def parse_options() -> argparse.Namespace:
    """Return the command-line options."""
    parser = argparse.ArgumentParser(description=__doc__)
    for option, description in {
        "--demo": "then remove an object from a generated shot, into demo/",
        "--test": "add the test tools, then lint, type-check and test",
        "--cpu": "no effect: the CPU OpenCL runtime is installed wherever it has a build",
        "--gpu": "add ONNX Runtime for CUDA even if this machine has no NVIDIA card",
        "--editable": "link the source instead of copying it, to work on it",
    }.items():
        parser.add_argument(option, action="store_true", help=description)
    parser.add_argument("--weights", type=Path, metavar="DIRECTORY", help="the models' weights")
    return parser.parse_args()


def create_environment(version: str) -> None:
    """Create .venv/ on Python `version` (such as "3.14"), unless it works and has that version."""
    if probe_python(version, PYTHON) and read_output(*PIP, "--version"):
        return
    python = find_python(version) or download_python(version)
    if not python:
        raise InstallError(
            f"Python {version} was not found and uv could not download it: install Python "
            f"{version} with its venv module (python.org/downloads), then run this again"
        )
    run_step(f"Creating {ENVIRONMENT} on {python}", python, "-m", "venv", "--clear", ENVIRONMENT)


def find_python(version: str) -> "str | None":
    """Return the path of an installed Python `version` that runs, or None."""
    paths = (probe_python(version, *command) for command in list_python_commands(version))
    return next(filter(None, paths), None)


def list_python_commands(version: str) -> "Iterator[Sequence[object]]":
    """Yield commands that may start Python `version`. Some, such as pyenv's shims, may fail."""
    yield [sys.executable]
    for name in f"python{version}", "python3", "python":
        executables = (shutil.which(name, path=directory) for directory in os.get_exec_path())
        yield from ([executable] for executable in executables if executable)
    yield ["py", f"-{version}"]
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for directory in pyenv_root / "versions", DOWNLOADED_PYTHONS:
        for pattern in f"*/bin/python{version}", "*/python.exe":
            yield from ([path] for path in sorted(directory.glob(pattern)))
    uv_python = read_output("uv", "python", "find", "--system", version)
    if uv_python:
        yield [uv_python]


def probe_python(version: str, *command: object) -> "str | None":
    """Return the path of the interpreter that `command` starts, if it is Python `version`."""
    return read_output(*command, "-I", "-X", "utf8", "-c", PYTHON_PROBE, version)


def download_python(version: str) -> "str | None":
    """Download Python `version` into .python/ with uv, and return its path, or None on failure."""
    print(f"== Downloading Python {version} with uv", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        uv: object = "uv"
        if not read_output(uv, "--version"):
            read_output(sys.executable, "-m", "pip", "install", "--target", directory, "uv")
            uv = Path(directory) / "bin" / "uv"
        options = "--no-bin", "--no-registry", "--install-dir", DOWNLOADED_PYTHONS
        read_output(uv, "python", "install", *options, version)
    return find_python(version)


def install_packages(options: argparse.Namespace) -> None:
    """Install Cleanplate and its dependencies in .venv/, with CUDA support if it is useful."""
    shutil.rmtree(ROOT / "build", ignore_errors=True)  # a stale one would ship deleted modules
    # Only in strict mode can mypy see an editable install.
    editable = ["--config-settings", "editable_mode=strict", "--editable"] * options.editable
    run_step(
        "Installing Cleanplate", *PIP, "install", *editable, ".[test]" if options.test else "."
    )
    has_gpu_build = read_output(PYTHON, "-m", "pip", "show", GPU_ONNX_RUNTIME)
    if options.gpu or has_gpu_build or read_output("nvidia-smi", "-L"):
        try:
            install_gpu_onnx_runtime()
        except InstallError as error:
            if options.gpu:
                raise
            print(f"install.py: {error}. Until then the models run on the CPU.", file=sys.stderr)


def install_gpu_onnx_runtime() -> None:
    """Replace the CPU build of ONNX Runtime with the CUDA build, or restore it on failure.

    The two builds own the same files. Everything is downloaded before either is uninstalled.
    """
    cpu_requirement = read_output(PYTHON, "-I", "-c", CPU_REQUIREMENT_QUERY)
    gpu_requirement = read_output(PYTHON, "-I", "-c", GPU_REQUIREMENT_QUERY)
    with tempfile.TemporaryDirectory() as wheel_directory:
        download = "download", "--no-deps", "--dest", wheel_directory
        run_step("Downloading ONNX Runtime", *PIP, *download, cpu_requirement, gpu_requirement)
        try:
            run_step("Installing CUDA and cuDNN", *PIP, "install", gpu_requirement)
            replace_onnx_runtime(GPU_ONNX_RUNTIME, wheel_directory)
        except BaseException:
            replace_onnx_runtime(CPU_ONNX_RUNTIME, wheel_directory)
            raise


def replace_onnx_runtime(distribution: str, wheel_directory: str) -> None:
    """Make `distribution`, from `wheel_directory`, the only build of ONNX Runtime."""
    uninstall = "uninstall", "--quiet", "--yes", CPU_ONNX_RUNTIME, GPU_ONNX_RUNTIME
    run_step("Uninstalling ONNX Runtime", *PIP, *uninstall)
    install = "install", "--no-deps", "--no-index", "--find-links", wheel_directory
    run_step(f"Installing {distribution}", *PIP, *install, distribution)
    run_step(f"Loading {distribution}", PYTHON, "-I", "-c", "import onnxruntime")


def run_step(description: str, *command: object) -> None:
    """Print `description` and run `command` in the checkout. Raise InstallError if it fails."""
    print(f"== {description}", flush=True)
    if subprocess.call(list(map(str, command)), cwd=str(ROOT), env=get_environment_variables()):
        raise InstallError(f"'{description}' failed: correct the error above, and run this again")


def read_output(*command: object) -> "str | None":
    """Return the standard output of `command`, or None if it cannot start or it fails."""
    try:
        output = subprocess.check_output(
            list(map(str, command)),
            cwd=str(ROOT),
            env=get_environment_variables(),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return output.decode(errors="surrogateescape").strip()


def get_environment_variables() -> "dict[str, str]":
    """Return os.environ with .venv/ first on PATH, and without another Python's search paths."""
    variables = dict(os.environ, PATH=os.pathsep.join([str(SCRIPTS), *os.get_exec_path()]))
    for name in "PYTHONPATH", "PYTHONHOME":
        variables.pop(name, None)
    return variables


if __name__ == "__main__":
    try:
        main()
    except InstallError as error:
        sys.exit(f"install.py: {error}")
