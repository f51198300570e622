"""Omissions from pyproject.toml that would break an install silently, or later."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import cleanplate

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_NAMES = "cl_kernels", "engine", "onnx_models", "plugin"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = PYPROJECT["project"]


def list_package_files(root):
    paths = (path for name in PACKAGE_NAMES for path in (root / name).rglob("[!.]*"))
    return {path.relative_to(root) for path in paths if path.is_file() and path.suffix != ".pyc"}


def test_the_installed_package_has_every_source_and_data_file():
    assert list_package_files(Path(cleanplate.__file__).parent) == list_package_files(ROOT)


def test_every_source_directory_is_a_package():
    """mypy and import-linter skip a directory that has no __init__.py."""
    modules = {path for path in list_package_files(ROOT) if path.suffix == ".py"}
    assert {path.with_name("__init__.py") for path in modules} - modules == set()


def test_every_dependency_has_a_lower_and_an_upper_bound():
    groups = PYPROJECT["build-system"]["requires"], PROJECT["dependencies"]
    groups += tuple(PROJECT["optional-dependencies"].values())
    for requirement in (Requirement(line) for group in groups for line in group):
        assert {bound.operator for bound in requirement.specifier} == {">=", "<"}, requirement


def test_pip_and_install_py_require_the_same_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert SpecifierSet(PROJECT["requires-python"]) == SpecifierSet(f"=={version}.*")
