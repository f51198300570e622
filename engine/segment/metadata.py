"""The schema of Segment's metadata in solve.json."""

import msgspec

from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError


class SegmentMetadata(msgspec.Struct, frozen=True):
    """Segment's stored keys. Hosts add keys of their own, so unknown keys are accepted."""

    tracker_name: str = msgspec.field(name="model")
    model_path: str = msgspec.field(name="trained")  # empty if none
    flow_name: str = msgspec.field(name="flow")
    quality: str = msgspec.field(name="quality")
    colorspace: str = msgspec.field(name="colorspace")  # the control's, else the plate's
    cuts: list[int] = msgspec.field(name="cuts")  # the first frames of all subshots but the first
    object_names: list[str] = msgspec.field(name="objects")  # in the order of the record prefixes
    # By object name, the effects that it has on any frame.
    effect_names: dict[str, list[str]] = msgspec.field(name="effects", default={})


def read_metadata(solve: Solve) -> SegmentMetadata:
    """Return the validated metadata of a Segment solve."""
    try:
        return msgspec.convert(solve.metadata, SegmentMetadata)
    except msgspec.ValidationError as error:
        raise CleanplateError(
            f"the solve in {solve.store.directory} is damaged ({error}): "
            "delete that directory and solve again"
        ) from None
