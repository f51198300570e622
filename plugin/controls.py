"""The controls of both nodes, as plugin.json declares them, and the parsing of their values."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import msgspec

from cleanplate.directories import expand_user
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.plugin.frame_lists import parse_frame_list

ControlValues = dict[str, Any]  # by control name
# What a change of value invalidates. Every staleness check is derived from this.
Effect = Literal[
    "solve",  # the solve
    "range",  # the solve too, which stores the value as its own frame range
    "render",  # only the frames rendered from the solve
    "storage",  # where the solve is saved
    "machine",  # the hardware in use: a saved solve and finished output stay valid
    "nothing",  # buttons, drawing tools and export paths
]


class Control(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of "controls" in plugin.json."""

    name: str
    label: str
    nodes: list[str]
    affects: Effect
    type: str
    default: Any
    help: str
    group: str = ""
    choices: list[str] | None = None
    suffix: str = ""  # of a file that may be named instead of one of `choices`
    replaces: str = ""  # the choice control that this names a file for, in OpenFX
    min: float = 0
    max: float = 0
    hosts: list[str] | None = None  # those that show it, of "cli", "python" and "ofx"; None is all
    input: str = ""  # the optional input without which it has no effect
    requires: dict[str, list[str]] = {}  # it has no effect unless these controls have these values
    pixels: bool = False  # it is a length in pixels, which scales with a proxy
    hidden: bool = False
    edits_solve: bool = False  # a tool or a button that changes a control of the solve
    continues_row: bool = False  # the next control is on the same row of a host's panel

    @property
    def options(self) -> list[str]:
        """The values of a choice control, as help text lists them."""
        return [*(self.choices or ()), *[f"FILE{self.suffix}"] * bool(self.suffix)]

    def parse_value(self, value: Any, base_directory: Path = Path()) -> Any:
        """Return `value`, given as text or a Python object, in the type that the engine takes.

        None and blank text give the default. A relative path counts from `base_directory`.
        """
        try:
            return self._convert_value(value, base_directory)
        except (TypeError, ValueError, OverflowError):
            message = f"{self.name} cannot be {value!r:.80}: {self._describe_valid_values()}"
            raise CleanplateError(message) from None

    def names_file(self, value: Any) -> bool:
        """Return whether the parsed `value` is the path of a file."""
        return bool(value) and (
            self.type == "file" or (bool(self.suffix) and value not in (self.choices or ()))
        )

    @contextmanager
    def explain_read_errors(self, path: str) -> Iterator[None]:
        """Raise an OSError from reading `path`, this control's file, as a CleanplateError."""
        try:
            yield
        except OSError as error:
            reason = explain_os_error(error)
            raise CleanplateError(f"cannot read the {self.name} file {path}: {reason}") from None

    def _convert_value(self, value: Any, base_directory: Path) -> Any:
        if value is None or (isinstance(value, str) and not value.strip()):
            return float(self.default) if self.type == "float" else self.default
        is_text = isinstance(value, str | os.PathLike) and "\0" not in str(value)
        match self.type:
            case "choice" if is_text and value in (self.choices or ()):
                return value
            case "choice" if is_text and self.suffix and str(value).lower().endswith(self.suffix):
                return str(resolve_path(value, base_directory))
            case "bool" if value in (False, True):
                return bool(value)
            case "float" if value is not True and self.min <= float(value) <= self.max:
                return float(value)
            case "int" if self.min <= float(value) <= self.max and float(value).is_integer():
                return int(float(value))
            case "frames":
                return parse_frame_list(value, self.name)
            case "names":
                return tuple(map(str.strip, value.split(",") if isinstance(value, str) else value))
            case "file" | "folder" if is_text:
                return str(resolve_path(value, base_directory))
            case "text" | "lines" | "readout" if is_text or isinstance(value, int):
                return str(value)
        raise ValueError

    def _describe_valid_values(self) -> str:
        return {
            "choice": f"use {', '.join(self.options)}",
            "bool": "use true or false",
            "int": f"use a whole number from {self.min:g} to {self.max:g}",
            "float": f"use a number from {self.min:g} to {self.max:g}",
            "names": "give names such as boom,stand",
            "file": "give the path of a file",
            "folder": "give the path of a directory",
        }.get(self.type, "give text")


def resolve_path(text: str, base_directory: Path = Path()) -> Path:
    """Return a user's path with ~ expanded, counted from `base_directory` if it is relative.

    `new/../name` becomes `name` if `new` is missing: a check for an existing file would not find
    it, though a write, which creates `new`, would replace it.
    """
    path = base_directory / expand_user(text)
    is_indirect = any(part.name == ".." and not part.exists() for part in (path, *path.parents))
    return Path(os.path.realpath(path)) if is_indirect else path


@cache
def load_manifest() -> dict[str, Any]:
    """Return the contents of plugin.json."""
    return dict(json.loads((resources.files("cleanplate") / "plugin.json").read_bytes()))


def list_controls(node_name: str, host: str = "") -> list[Control]:
    """Return the controls that every host shows on a node, and those that only `host` shows."""
    return [
        control
        for control in msgspec.convert(load_manifest()["controls"], list[Control])
        if node_name in control.nodes and (control.hosts is None or host in control.hosts)
    ]


def get_job_controls(command: str) -> dict[str, Control]:
    """Return the controls of a command by name: "remove" also has those of its Segment node."""
    return {c.name: c for node_name in (command, "segment") for c in list_controls(node_name)}


@cache
def get_control_names(node_name: str, *effects: Effect) -> frozenset[str]:
    """Return the names of a node's controls, in any host, that affect one of `effects`."""
    entries = load_manifest()["controls"]
    return frozenset(
        e["name"] for e in entries if node_name in e["nodes"] and e["affects"] in effects
    )


def resolve_controls(node_name: str, explicit_controls: Mapping[str, Any]) -> ControlValues:
    """Return a parsed value for every control of a node, with defaults for those not given."""
    controls = {control.name: control for control in list_controls(node_name)}
    for name in explicit_controls.keys() - controls.keys():
        raise CleanplateError(f"{node_name} has no control named {name}: use {', '.join(controls)}")
    return {name: c.parse_value(explicit_controls.get(name)) for name, c in controls.items()}


def describe_ineffective_controls(node_name: str, values: ControlValues) -> list[str]:
    """Return a line for each non-default control in `values` whose `requires` is not met."""
    return [
        f"{control.name} has no effect while {name} is {values[name]}: "
        f"set {name} to {' or '.join(required_values)}, or leave {control.name} out"
        for control in list_controls(node_name)
        for name, required_values in control.requires.items()
        if values[control.name] != control.default and values[name] not in required_values
    ]


def build_settings[Settings](settings_type: type[Settings], values: ControlValues) -> Settings:
    """Return an engine settings dataclass, filled from the controls of the same names."""
    return settings_type(**{f.name: values[f.name] for f in fields(settings_type)})  # type: ignore[arg-type]
