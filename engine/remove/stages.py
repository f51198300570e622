"""The dependency graph of Remove's stages, from which every cache key is derived."""

from types import ModuleType

from cleanplate.engine.effects.detector import get_detector_key
from cleanplate.engine.inpainting import (
    alignment,
    bending,
    candidates,
    compositing,
    contrast,
    descriptors,
    labelling,
    shift_map,
    still,
    tiles,
)
from cleanplate.engine.motion import (
    affine_track,
    align,
    camera,
    change,
    plane_track,
    residual,
    rigid_parts,
    view_stack,
)
from cleanplate.engine.motion import layers as separation
from cleanplate.engine.remove import (
    calibration,
    chunks,
    fidelity,
    grain,
    grey,
    groups,
    inpainting_model,
    keyframes,
    layers,
    leftovers,
    motion,
    paint,
    rigid_layers,
    screen,
    seam,
    sequences,
    shade,
    sources,
    views,
    visibility,
    working_space,
)
from cleanplate.engine.remove.masks import dropouts, effective, effects, wires
from cleanplate.engine.remove.methods import (
    auto,
    chunk_volume,
    clone,
    clone_plan,
    clone_sources,
    dynamic_texture,
    embed,
    volumetric,
)
from cleanplate.engine.remove.sampling import (
    consensus,
    defocus,
    fit,
    foreground,
    fuse,
    propagation,
    region,
    screen_content,
    sharpness,
)
from cleanplate.engine.stage import Stage


def _collect_parameters(*modules: ModuleType) -> tuple[object, ...]:
    return tuple(module.PARAMETERS for module in modules)


_EFFECTS = effects.PARAMETERS, get_detector_key()
_SPACE = working_space.PARAMETERS, working_space.QUALITY_PRESETS
_MOTION = _collect_parameters(motion, grey, camera, change, residual, separation, align)
_SOURCES = _collect_parameters(sources, visibility, fidelity)
_KEYFRAMES = _collect_parameters(keyframes, region, fit, defocus, sharpness, fuse, grain)
_REGIONS = _collect_parameters(
    inpainting_model,
    still,
    shift_map,
    descriptors,
    tiles,
    candidates,
    alignment,
    labelling,
    bending,
    compositing,
)
_FILL = _collect_parameters(
    propagation,
    foreground,
    auto,
    clone,
    clone_plan,
    clone_sources,
    dynamic_texture,
    volumetric,
    chunk_volume,
    contrast,
    embed,
)
_RIGID = _collect_parameters(views, view_stack, affine_track, rigid_parts, rigid_layers, consensus)

# name, version, input stages, controls, parameters
SCAN = Stage("scan", 3, (), ("cuts",))
MASKS = Stage("masks", 1, (), ("grow", "feather"), (effective.PARAMETERS,))
SEQUENCES = Stage("sequences", 1, (SCAN, MASKS), (), (sequences.PARAMETERS,))
DROPOUTS = Stage("dropouts", 2, (SEQUENCES,), ("quality",), (dropouts.PARAMETERS,))
WIRES = Stage("wires", 1, (DROPOUTS,), ("quality",), (wires.PARAMETERS,))
EFFECTS = Stage("effects", 2, (WIRES,), ("effects", "shadow"), _EFFECTS)
GROUPS = Stage("groups", 1, (EFFECTS,), (), (groups.PARAMETERS,))
SPACE = Stage("space", 2, (GROUPS,), ("quality",), _SPACE)
CHUNKS = Stage("chunks", 2, (SPACE,), (), (chunks.PARAMETERS,))
MOTION = Stage("motion", 2, (CHUNKS,), ("flow", "quality"), _MOTION + _SPACE)
SCREEN = Stage("screen", 1, (MOTION,), (), _collect_parameters(screen, screen_content))
PLANES = Stage("planes", 1, (SCREEN,), (), (plane_track.PARAMETERS,))
LAYERS = Stage("layers", 2, (PLANES,), (), (layers.PARAMETERS,))
LEFTOVERS = Stage("leftovers", 2, (LAYERS,), (), (leftovers.PARAMETERS,))
CALIBRATION = Stage("calibration", 3, (LAYERS,), (), (calibration.PARAMETERS,))
PAINT = Stage("paint", 1, (CALIBRATION,), (), (paint.PARAMETERS,))
SOURCES = Stage("sources", 3, (LEFTOVERS, PAINT), ("sources", "quality"), _SOURCES)
KEYFRAMES = Stage("keyframes", 5, (SOURCES,), ("inpaint", "quality"), _KEYFRAMES + _REGIONS)
RIGID = Stage("rigid", 2, (SOURCES,), (), _RIGID)
FILL = Stage("fill", 7, (RIGID, KEYFRAMES), ("method", "neighbours", "flow", "quality"), _FILL)
BLEND = Stage("blend", 4, (FILL,), (), _collect_parameters(seam, shade))
