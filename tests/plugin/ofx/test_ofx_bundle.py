"""The bundle on each system, the toolbar, and what saved scripts depend on."""

import plistlib
import re
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from ofx_abi import SUITES

from cleanplate.errors import CleanplateError
from cleanplate.plugin.controls import list_controls, load_manifest
from cleanplate.plugin.ofx import bundle as builder
from cleanplate.plugin.ofx import describe, reference

ROOT = Path(__file__).resolve().parents[3]


def test_linux_needs_no_newer_glibc_than_centos_7(tmp_path):
    bundle_path = builder.install_bundle(tmp_path, ("linux", "x86_64"))
    binary = (bundle_path / "Contents" / "Linux-x86-64" / "Cleanplate.ofx").read_bytes()
    assert binary.startswith(b"\x7fELF")
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", binary))) <= 17
    assert sorted(path.name for path in (bundle_path / "Contents").iterdir()) == [
        "Info.plist",
        "Linux-x86-64",
        "Resources",
    ]


def test_macos_bundle_is_a_mach_o_library(tmp_path):
    contents = builder.install_bundle(tmp_path, ("darwin", "arm64")) / "Contents"
    name = plistlib.loads((contents / "Info.plist").read_bytes())["CFBundleExecutable"]
    binary = (contents / "MacOS" / name).read_bytes()
    assert binary.startswith(b"\xcf\xfa\xed\xfe") and b"_OfxGetPlugin" in binary


def test_windows_bundle_is_a_dll_that_passes_on_stderr(tmp_path):
    binary = (
        builder.install_bundle(tmp_path, ("win32", "amd64")) / "Contents/Win64/Cleanplate.ofx"
    ).read_bytes()
    assert binary.startswith(b"MZ") and b"OfxGetNumberOfPlugins" in binary
    assert b"GetStdHandle" in binary and b"DuplicateHandle" in binary


def test_the_binary_is_not_renamed_out_of_the_temporary_directory(tmp_path, monkeypatch):
    """On Windows a renamed file keeps that directory's owner-only ACL."""

    def compile_shim(build_directory, target):
        (build_directory / "shim").write_bytes(b"shim")
        (build_directory / "shim").chmod(0o755)
        (tmp_path / "original").hardlink_to(build_directory / "shim")
        return build_directory / "shim"

    monkeypatch.setattr(builder, "_compile_shim", compile_shim)
    [binary] = builder.install_bundle(tmp_path).glob("Contents/*/*.ofx")
    assert binary.read_bytes() == b"shim" and not binary.samefile(tmp_path / "original")
    assert binary.stat().st_mode & 0o555 == 0o555


def test_the_shim_declares_each_suite_in_the_order_of_the_specification():
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "plugin/ofx/abi.h").read_text(), flags=re.DOTALL)
    structs = re.findall(r"typedef struct \{([^}]*)\} (\w+Suite);", header)
    specification = {name: list(functions) for (name, _), functions in SUITES.items()}
    assert {f"Ofx{name}" for _, name in structs} == specification.keys()
    for body, name in structs:
        declarations = re.findall(r"\(\*(\w+)\)|Unused ([^;]+)", body)
        members = [member for pair in declarations for member in "".join(pair).split(", ")]
        assert members == specification[f"Ofx{name}"][: len(members)]


def test_an_unwritable_directory_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CleanplateError, match="choose another directory"):
        builder.install_bundle(tmp_path / "file")


def test_the_python_path_is_escaped_in_c():
    line = describe.generate_constants_header('C:\\new "é"??/\n').splitlines()[0]
    assert line == r'#define PYTHON_PATH "C:\134new \042\303\251\042\077\077/\012"'


def test_the_toolbar_creates_and_connects_the_nodes(bundle, monkeypatch):
    nuke, nodes = MagicMock(), {}
    nuke.createNode = lambda name: nodes.setdefault(name, MagicMock())
    monkeypatch.setitem(sys.modules, "nuke", nuke)
    runpy.run_path(str(bundle / "Contents" / "Resources" / "menu.py"))
    commands = dict(call.args for call in nuke.menu().addMenu().addCommand.call_args_list)
    commands["Segment and Remove"]()
    version = load_manifest()["version"]
    segment, remove = (
        nodes[f"OFX{node['id']}_v{version}"] for node in load_manifest()["nodes"].values()
    )
    assert [call.args for call in remove.setInput.call_args_list] == [
        (0, segment.input(0)),
        (1, segment),
    ]


def test_saved_scripts_keep_their_meaning():
    """Hosts store a choice by its index, so choices are only added at the end."""
    version_1 = {
        ("segment", "tool"): "outline add subtract off",
        ("segment", "edge"): "cover tight soft",
        ("segment", "view"): "matte overlay",
        ("remove", "view"): "result patch matte origin",
        ("segment", "model"): "sam2 deeplab",
        ("remove", "method"): "auto propagate patch embed",
        ("remove", "quality"): "draft normal best",
    }
    assert load_manifest()["version"] == 1
    for (node, name), stored in version_1.items():
        [control] = (control for control in list_controls(node, "ofx") if control.name == name)
        assert " ".join(control.choices).startswith(stored)


def test_the_reference_is_current():
    assert (ROOT / "docs" / "controls.md").read_text("utf-8") == reference.generate_page()
