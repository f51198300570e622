"""Write a node's frame to paint and the mask of its missing area, as EXR files."""

from pathlib import Path

import OpenImageIO as oiio

from cleanplate.engine.image.arrays import Image, convert_to_float
from cleanplate.engine.storage.files import write_atomically
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.plugin.media.clean_plate import get_mask_path
from cleanplate.plugin.media.image_io import write_parts
from cleanplate.plugin.media.names import Pattern
from cleanplate.plugin.session.session import Session
from cleanplate.plugin.session.state import NodeState


def export_paint_frame(session: Session, state: NodeState) -> tuple[int, Path]:
    """Write the file that the `paint_file` control names, and return the frame and its path.

    An existing file is never replaced, since it may have been painted.
    """
    path, label = state.get_path("paint_file"), state.get_label("paint_file")
    if not path or path.suffix.lower() != ".exr":
        raise CleanplateError(f"{label} must be an EXR file: give a path such as paint.####.exr")
    if state.is_proxy:
        raise CleanplateError("a frame to paint must be at full size: turn the proxy off")
    frame, image, mask = session.render_paint_frame(state)
    path = pattern.get_path(frame) if (pattern := Pattern.parse_pattern(path)) else path
    files = {path: image, get_mask_path(path): mask}
    for existing in filter(Path.exists, files):
        raise CleanplateError(f"{existing} already exists: delete it, or change {label}")
    for file_path, pixels in files.items():
        _write_image(file_path, pixels)
    return frame, path


def _write_image(path: Path, image: Image) -> None:
    height, width, channel_count = image.shape
    spec = oiio.ImageSpec(width, height, channel_count, oiio.TypeDesc("float"))
    if channel_count == 1:
        spec.channelnames, spec.alpha_channel = ("A",), 0
    try:
        with write_atomically(path, replace=False) as partial_path:
            write_parts(partial_path, "openexr", [(spec, convert_to_float(image))])
    except OSError as error:
        raise CleanplateError(f"cannot write {path}: {explain_os_error(error)}") from None
