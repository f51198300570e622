"""Write docs/controls.md from plugin.json: `python -m cleanplate.plugin.ofx.reference`."""

from collections.abc import Iterator

from cleanplate.plugin.controls import Control, list_controls, load_manifest

INTRODUCTION = """\
# Controls

A control has one name everywhere: `grow` is the nodes' parameter, `--grow` on the command line and
`grow=` in Python. Those marked "node" are only in [OpenFX hosts](hosts/README.md).

This page is made from plugin.json by
`python -m cleanplate.plugin.ofx.reference > docs/controls.md`.
"""


def generate_page() -> str:
    """Return the Markdown source of docs/controls.md."""
    return "\n".join([INTRODUCTION, *_format_sections()])


def _format_sections() -> Iterator[str]:
    for name, node in load_manifest()["nodes"].items():
        yield f"## {node['label']}\n\n{node['help']} Its OpenFX identifier is `{node['id']}`.\n"
        yield "| Input | What it is |\n|---|---|"
        yield from (f"| {clip['name']} | {clip['help']} |" for clip in node["inputs"])
        controls = [c for c in list_controls(name, "ofx") if not c.hidden or c.affects == "solve"]
        for group in dict.fromkeys(control.group for control in controls):
            yield f"\n### {node['label']}: {group.lower() or 'main controls'}\n"
            yield "| Name | Label | Values | Default | What it does |\n|---|---|---|---|---|"
            yield from (_format_row(control) for control in controls if control.group == group)
        yield ""


def _format_row(control: Control) -> str:
    values = ", ".join(control.choices or [control.type])
    if control.type in ("int", "float"):
        values = f"{control.min:.10g} to {control.max:.10g}"
    name = f"`{control.name}`" + " (node)" * bool(control.hosts)
    default = "" if control.default is None else str(control.default).lower()
    return f"| {name} | {control.label} | {values} | {default} | {control.help} |"


if __name__ == "__main__":
    print(generate_page(), end="")
