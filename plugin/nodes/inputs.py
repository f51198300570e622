"""What a node is given besides its shot and its control values."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from cleanplate.engine.image.shot import Clip
from cleanplate.engine.segment.prompts import Prompts
from cleanplate.plugin.controls import ControlValues

MATTE_NAMES = "matte", "keep", "avoid", "shade"


@dataclass(frozen=True)
class NodeInputs:
    """The clips and prompts of a node. The last three fields only serve to check a saved solve."""

    mattes: Mapping[str, Clip] = field(default_factory=dict)  # by a name in MATTE_NAMES
    clean_plates: Mapping[int, Clip] = field(default_factory=dict)  # each is read at its frame
    prompts: Prompts = field(default_factory=Prompts)  # Remove tracks them if it has no "matte"
    explicit_controls: Set[str] = frozenset()  # the names of the controls that the user set
    # For "plate" and each matte, a value for each frame that changes when its file is written.
    file_signatures: Mapping[str, list[str]] = field(default_factory=dict)
    layer: str = ""  # the layer of the plate's files that the shot reads

    def marks_object(self, values: ControlValues) -> bool:
        """Return whether a matte, a prompt or a trained model says what the object is."""
        return bool("matte" in self.mattes or self.prompts.items or values.get("trained"))


def get_matte_options(matte_name: str, values: ControlValues) -> tuple[str, bool]:
    """Return (channel, invert) for reading a matte. The controls apply only to "matte"."""
    return (values["channel"], values["invert"]) if matte_name == "matte" else ("", False)
