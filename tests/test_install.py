"""install.py, with mock interpreters, a mock uv and a mock pip. Nothing is downloaded."""

import argparse
import ast
import importlib.util
import os
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[1] / "install.py"
VERSION = "3.99"  # no real interpreter on the machine can match

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the mock programs are shell scripts")


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nPATH={os.defpath}\n{body}\n")
    path.chmod(0o755)
    return path


def write_python(path, version=VERSION):
    """Write a mock that answers the version probe, and logs its other arguments."""
    body = f"""
        for last; do :; done
        if [ "$1" != -I ]; then echo "$@" >> "$0.log"; echo pip
        elif [ "$last" = {version} ]; then echo "$0"; fi"""
    return write_program(path, body)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """install.py as a module, in an empty checkout on a machine with no other program."""
    script = tmp_path / "install.py"
    script.write_bytes(SCRIPT.read_bytes())
    spec = importlib.util.spec_from_file_location("install", script)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in ("shims", "bin")))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    monkeypatch.setattr(sys, "executable", str(write_python(tmp_path / "old" / "python", "3.8")))
    return module


def test_the_script_parses_on_python_3_6():
    assert ast.parse(SCRIPT.read_bytes(), feature_version=(3, 6)).body


def test_the_probe_accepts_only_the_requested_version(install):
    python, version = sys._base_executable, "{}.{}".format(*sys.version_info)
    assert Path(install.probe_python(version, python)).samefile(python)
    assert not install.probe_python(VERSION, python)


@pytest.mark.parametrize(
    "path", ["bin/python3.99", "bin/python3", "pyenv/versions/a/bin/python3.99"]
)
def test_python_is_found_behind_a_failing_shim(install, tmp_path, path):
    write_program(tmp_path / "shims" / f"python{VERSION}", "exit 127")
    write_python(tmp_path / "shims" / "python3", "3.15")
    python = write_python(tmp_path / path)
    assert install.find_python(VERSION) == str(python)


@pytest.mark.parametrize("is_uv_installed", [True, False])
def test_a_missing_python_is_downloaded_with_uv(install, tmp_path, is_uv_installed):
    python = write_python(tmp_path / "download")
    body = f"""
        case "$1 $2" in
        "--version ") echo uv;;
        "python install") mkdir -p "$6/a/bin"; cp {python} "$6/a/bin/python$7";;
        esac"""
    uv = write_program(tmp_path / ("bin" if is_uv_installed else "index") / "uv", body)
    if not is_uv_installed:
        body = f'[ "$3 $6" = "install uv" ] && mkdir "$5/bin" && cp {uv} "$5/bin"'
        write_program(Path(sys.executable), body)
    install.create_environment(VERSION)
    log = tmp_path / f".python/a/bin/python{VERSION}.log"
    assert log.read_text() == f"-m venv --clear {install.ENVIRONMENT}\n"


def test_without_python_one_line_says_what_to_install_and_the_environment_stays(install):
    write_python(install.PYTHON, "3.11")
    with pytest.raises(install.InstallError, match=f"^[^\n]*install Python {VERSION}[^\n]*$"):
        install.create_environment(VERSION)
    assert install.PYTHON.exists()


@pytest.mark.parametrize(("version", "is_rebuilt"), [("3.11", True), (VERSION, False)])
def test_only_an_environment_of_another_version_is_rebuilt(install, tmp_path, version, is_rebuilt):
    write_python(install.PYTHON, version)
    write_python(tmp_path / "bin" / "python")
    install.create_environment(VERSION)
    assert (tmp_path / "bin" / "python.log").exists() == is_rebuilt


@pytest.mark.parametrize("is_requested", [True, False])
@pytest.mark.parametrize("failing_step", [2, 3, 4, 5, 6, None])
def test_a_failed_cuda_install_leaves_the_cpu_build(install, is_requested, failing_step):
    distributions, steps = {"onnxruntime"}, []

    def run_step(description, *command):
        steps.append(description)
        if "uninstall" in command:
            distributions.clear()
        if len(steps) == failing_step:
            raise install.InstallError(description)
        if "install" in command and command[-1] != ".":
            distributions.add(command[-1])

    install.run_step, install.read_output = run_step, lambda *_: "onnxruntime-gpu"
    options = argparse.Namespace(gpu=is_requested, editable=False, test=False)
    if is_requested and failing_step:
        with pytest.raises(install.InstallError):
            install.install_packages(options)
    else:
        install.install_packages(options)
    assert distributions == {"onnxruntime" if failing_step else "onnxruntime-gpu"}
