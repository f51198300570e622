"""Generate the shim's headers: constants.h, and nodes.h from plugin.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cleanplate.engine.storage.solve import MANIFEST_NAME
from cleanplate.plugin.controls import Control, list_controls, load_manifest
from cleanplate.plugin.ofx import protocol

Properties = Mapping[str, str | int | float | Sequence[str]]  # by OpenFX name

C_NODE_NAMES = {"segment": "SEGMENT_NODE", "remove": "REMOVE_NODE"}
PARAMETER_TYPES = {  # any other control type is a String
    "button": "PushButton",
    "bool": "Boolean",
    "choice": "Choice",
    "float": "Double",
    "int": "Integer",
}
# Hosts expand the #### of a FilePath to one frame, so a sequence is a SingleLine.
STRING_MODES = {
    "lines": "MultiLine",
    "file": "FilePath",
    "folder": "DirectoryPath",
    "readout": "Label",
}
OPEN_GROUP = "Status"  # the only one that starts open
NO_NEW_LINE = 2  # of OfxParamPropLayoutHint, an extension of Nuke and Natron
EFFECT_PROPERTIES: Properties = {
    "OfxImageEffectPluginPropGrouping": "Cleanplate",
    "OfxImageEffectPropSupportedContexts": [
        "OfxImageEffectContextFilter",
        "OfxImageEffectContextGeneral",
    ],
    "OfxImageEffectPropSupportedPixelDepths": [
        f"OfxBitDepth{depth}" for depth in ("Float", "Half", "Short", "Byte")
    ],
    "OfxImageEffectPluginRenderThreadSafety": "OfxImageEffectRenderInstanceSafe",
    "OfxImageEffectPluginPropHostFrameThreading": 0,
    "OfxImageEffectPluginPropFieldRenderTwiceAlways": 0,
    "OfxImageEffectPropSupportsMultiResolution": 1,
    "OfxImageEffectPropSupportsTiles": 0,  # full frames are faster, but tiles are also correct
    "OfxImageEffectPropTemporalClipAccess": 1,
    "OfxImageEffectPropColourManagementStyle": "OfxImageEffectColourManagementOCIO",
    "OfxImageEffectPropColourManagementAvailableConfigs": "ofx-native-v1.5_aces-v1.3_ocio-v2.3",
}
# The parameters that get_clip_preferences in actions.c reads.
PREFERENCE_PARAMETERS = {"segment": [], "remove": ["view", "channel", "solve"]}


def generate_constants_header(python_path: str) -> str:
    """Return the C source of constants.h, for a shim that runs the interpreter at `python_path`."""
    manifest = load_manifest()
    constants: dict[str, str | int] = {
        "PYTHON_PATH": python_path,
        "WORKER_MODULE": "cleanplate.plugin.ofx",
        "BUILD_ID": protocol.compute_build_id(),
        "MAJOR_VERSION": manifest["version"],
        "SEGMENT_ID": manifest["nodes"]["segment"]["id"],
        "REMOVE_ID": manifest["nodes"]["remove"]["id"],
        "SOLVE_MANIFEST_NAME": MANIFEST_NAME,
        **protocol.C_CONSTANTS,
    }
    return "".join(
        f"#define {name} {_quote_string(value) if isinstance(value, str) else f'({value:d})'}\n"
        for name, value in constants.items()
    )


def generate_nodes_header() -> str:
    """Return the C source of nodes.h: a NodeDescription (see shim.h) for each node."""
    return "".join(_format_node(name, node) for name, node in load_manifest()["nodes"].items())


def _format_node(node_name: str, node: dict[str, Any]) -> str:
    effect_properties = {
        **_build_labels(node["label"]),
        "OfxPropPluginDescription": node["help"],
        "OfxImageEffectPropClipPreferencesSlaveParam": PREFERENCE_PARAMETERS[node_name],
        **EFFECT_PROPERTIES,
    }
    step_tables = {
        "effect_steps": _format_properties(effect_properties),
        "filter_context_steps": _format_context(node_name, node["inputs"][:1]),
        "general_context_steps": _format_context(node_name, node["inputs"]),
    }
    properties = [_quote_string(f"OfxImageClipPropRoI_{clip['name']}") for clip in node["inputs"]]
    controls = "".join(map(_format_control, list_controls(node_name, "ofx")))
    members = [f".name = {_quote_string(node_name)}"]
    for name, steps in step_tables.items():
        members.append(f".{name} = (const DescriptionStep[]){{\n{''.join(steps)}{{STEP_END}}}}")
    members.append(f".roi_properties = (const char *[]){{{', '.join(properties)}, 0}}")
    members.append(f".controls = (const ControlDescription[]){{\n{controls}{{0}}}}")
    return f"static const NodeDescription {C_NODE_NAMES[node_name]} = {{{', '.join(members)}}};\n"


def _format_control(control: Control) -> str:
    """Return the C initialiser of one ControlDescription."""
    affects_solve = control.affects in ("solve", "range")
    flags = control.type == "button", affects_solve, affects_solve or control.edits_solve
    values = *map(_quote_string, (control.name, control.label)), *(f"{flag:d}" for flag in flags)
    return f"{{{', '.join(values)}}},\n"


def _format_context(node_name: str, inputs: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the steps that define `inputs`, the output, and the controls that apply to them."""
    for clip in [*inputs, {"name": "Output"}]:
        is_input, is_optional = clip["name"] != "Output", clip.get("optional", False)
        components = ["RGBA", *["RGB"] * is_input, *["Alpha"] * is_optional]
        yield _format_step("STEP_CLIP", clip["name"])
        # No clip is declared as a mask: Natron cannot fetch a mask that has an alpha-only image.
        yield from _format_properties(
            {
                "OfxImageClipPropOptional": is_optional,
                "OfxImageClipPropFieldExtraction": "OfxFieldBoth",
                "OfxImageEffectPropSupportedComponents": [
                    f"OfxImageComponent{name}" for name in components
                ],
                "OfxImageEffectPropTemporalClipAccess": is_input,
                "OfxParamPropHint": clip.get("help", ""),
            }
        )
    clip_names = ["", *(clip["name"] for clip in inputs)]
    controls = [
        control for control in list_controls(node_name, "ofx") if control.input in clip_names
    ]
    for group in dict.fromkeys(["", *(control.group for control in controls)]):
        parent = group and f"group_{group.lower().replace(' ', '_')}"
        if group:
            yield _format_step("STEP_PARAMETER", parent, string="OfxParamTypeGroup")
            yield from _format_properties(_build_labels(group))
            yield from _format_properties(
                {
                    "OfxParamPropGroupOpen": group == OPEN_GROUP,
                    "OfxParamPropHint": f"{group} controls.",
                }
            )
        for control in controls:
            if control.group == group:
                yield from _format_parameter(control, parent)


def _format_parameter(control: Control, parent: str) -> Iterator[str]:
    parameter_type = PARAMETER_TYPES.get(control.type, "String")
    properties: dict[str, Any] = {
        **_build_labels(control.label),
        "OfxParamPropScriptName": control.name,
        "OfxParamPropHint": control.help,
        "OfxParamPropParent": parent,
        "OfxParamPropSecret": control.hidden,
    }
    if control.continues_row:
        properties["OfxParamPropLayoutHint"] = NO_NEW_LINE
    if control.type == "readout":
        properties |= {"OfxParamPropPersistant": 0, "OfxParamPropCanUndo": 0}
    default = control.default
    if parameter_type == "String":
        mode, default = STRING_MODES.get(control.type, "SingleLine"), default or ""
        properties["OfxParamPropStringMode"] = f"OfxParamStringIs{mode}"
        properties["OfxParamPropStringFilePathExists"] = 0
    elif control.choices:
        properties["OfxParamPropChoiceOption"] = control.choices
        default = control.choices.index(default)
    elif parameter_type in ("Double", "Integer"):
        number_type = float if parameter_type == "Double" else int
        default = number_type(default)
        # Resolve clamps a number to a tiny range unless it has both pairs of limits.
        for prefix in "OfxParamProp", "OfxParamPropDisplay":
            properties[f"{prefix}Min"] = number_type(control.min)
            properties[f"{prefix}Max"] = number_type(control.max)
    if parameter_type != "PushButton":
        properties["OfxParamPropDefault"] = default
        properties["OfxParamPropAnimates"] = 0
        properties["OfxParamPropEvaluateOnChange"] = control.affects != "nothing"
    yield _format_step("STEP_PARAMETER", control.name, string=f"OfxParamType{parameter_type}")
    yield from _format_properties(properties)


def _build_labels(label: str) -> dict[str, Any]:
    return dict.fromkeys(["OfxPropLabel", "OfxPropShortLabel", "OfxPropLongLabel"], label)


def _format_properties(properties: Properties) -> Iterator[str]:
    for name, value in properties.items():
        if isinstance(value, int | float):
            kind = "STEP_INT" if isinstance(value, int) else "STEP_DOUBLE"
            yield _format_step(kind, name, number=value)
        else:
            for index, string in enumerate([value] if isinstance(value, str) else value):
                yield _format_step("STEP_STRING", name, index, string=string)


def _format_step(kind: str, name: str, index: int = 0, number: float = 0, string: str = "") -> str:
    """Return the C initialiser of one DescriptionStep."""
    values = kind, _quote_string(name), str(index), repr(float(number)), _quote_string(string)
    return f"{{{', '.join(values)}}},\n"


def _quote_string(text: str) -> str:
    """Return `text` as a UTF-8 C literal, with octal escapes for quotes and trigraphs too."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="surrogateescape")
    )
    return f'"{"".join(characters)}"'
