"""Run the stages that stages.py declares, from a sequence's masks to a span's fill method."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import NamedTuple

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.motion.flow import FlowEstimator
from cleanplate.engine.remove import calibration, chunks, stages
from cleanplate.engine.remove.calibration import calibrate_subshot, list_grain_pairs, measure_grain
from cleanplate.engine.remove.chunks import Span, is_revealed_nearby, split_frames
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.grey import GreyFrames, convert_to_grey
from cleanplate.engine.remove.hole_masks import HoleMasks
from cleanplate.engine.remove.inpainting_model import InpaintingModel
from cleanplate.engine.remove.inputs import Plane, RemoveSettings
from cleanplate.engine.remove.keyframes import (
    inpaint_keyframes,
    measure_missing_areas,
    measure_paint_areas,
)
from cleanplate.engine.remove.layers import build_layers
from cleanplate.engine.remove.leftovers import drop_leftover_layers
from cleanplate.engine.remove.mask_cache import MaskResult, apply_mask_stage
from cleanplate.engine.remove.masks.dropouts import exclude_dropouts
from cleanplate.engine.remove.masks.effective import derive_holes
from cleanplate.engine.remove.masks.effects import add_effects, occlude_effects
from cleanplate.engine.remove.masks.wires import subtract_wires
from cleanplate.engine.remove.methods.auto import select_method
from cleanplate.engine.remove.methods.clone import CloneMethod
from cleanplate.engine.remove.methods.embed import EmbedMethod
from cleanplate.engine.remove.methods.patch import PatchMethod
from cleanplate.engine.remove.methods.propagate import PropagateMethod
from cleanplate.engine.remove.methods.protocol import FillInputs, FillMethod, FillMethodFactory
from cleanplate.engine.remove.motion import estimate_motion
from cleanplate.engine.remove.paint import blend_clean_plate
from cleanplate.engine.remove.planes import impose_planes, track_planes
from cleanplate.engine.remove.results import MotionLayer, PairMotions, Sources
from cleanplate.engine.remove.rigid_layers import RigidLayerFinder
from cleanplate.engine.remove.sampling.propagation import propagate_fill
from cleanplate.engine.remove.screen import detect_screen_content, exclude_screen_content
from cleanplate.engine.remove.sequences import FrameSequence, RenumberedClip
from cleanplate.engine.remove.shade import RelitPlate
from cleanplate.engine.remove.sources import select_sources
from cleanplate.engine.remove.views import ViewReader
from cleanplate.engine.remove.working_space import (
    QUALITY_PRESETS,
    WorkingSpace,
    compute_working_space,
)
from cleanplate.engine.stage import Stage
from cleanplate.engine.storage.store import RecordStore

FILL_METHODS: dict[str, FillMethodFactory] = {
    "auto": select_method,
    "propagate": PropagateMethod,
    "clone": CloneMethod,
    "patch": PatchMethod,
    "embed": EmbedMethod,
}


class Analysis(NamedTuple):
    """All that the blend stage needs to fill the holes of a span's targets."""

    space: WorkingSpace
    method: FillMethod
    background: MotionLayer
    grain: Grain
    missing_areas: dict[int, int]  # by frame: the pixels that are inpainted, if enough to see


@dataclass(frozen=True)
class Pipeline:
    """Passes each stage its inputs. No stage sees this object."""

    shot: Shot
    plate_hashes: Mapping[int, str]
    clean_plates: Mapping[int, Clip]
    allowed_frames: frozenset[int]
    settings: RemoveSettings
    key_controls: Mapping[str, object]
    key_inputs: object  # JSON values that identify every input but the plate and the mattes
    flow: FlowEstimator
    model: InpaintingModel
    device: Device
    context: ExecutionContext
    planes: tuple[Plane, ...] = ()

    @property
    def has_distant_inputs(self) -> bool:
        """Whether the user has named frames that a hole needs, however far away they are."""
        has_marked_frames = bool(self.clean_plates or self.planes)
        return has_marked_frames or not self.allowed_frames.issuperset(self.shot.frames)

    def renumber_inputs(self, sequence: FrameSequence) -> "Pipeline":
        """Return the pipeline whose inputs have the consecutive frame numbers of `sequence`."""
        plate = RenumberedClip(self.shot.plate, sequence.shot_frames)
        clean_frames = sequence.renumber_values({frame: frame for frame in self.clean_plates})
        return replace(
            self,
            shot=replace(self.shot, plate=plate, frames=sequence.frames),
            plate_hashes=sequence.renumber_values(self.plate_hashes),
            clean_plates={
                number: RenumberedClip(self.clean_plates[frame], clean_frames)
                for number, frame in clean_frames.items()
            },
            allowed_frames=frozenset(sequence.renumber_values(dict.fromkeys(self.allowed_frames))),
            planes=tuple(
                plane._replace(frame=number)
                for plane in self.planes
                for number in sequence.renumber_values({plane.frame: None})
            ),
        )

    def prepare_masks(self, masks: HoleMasks) -> MaskResult:
        """Run the stages from dropouts to effects. The flagged frames have a suspect matte."""
        shot, settings, context = self.shot, self.settings, self.context
        space = compute_working_space(shot, shot.frames, masks, settings.quality)
        blocks = split_frames(shot.frames, chunks.PARAMETERS.mask_block_frames)
        shared = space.scale, astuple(space.tone)

        def find_dropouts(frames: range) -> MaskResult:
            return MaskResult(*exclude_dropouts(space, context))

        def find_wires(frames: range) -> MaskResult:
            return MaskResult(subtract_wires(space.select_frames(frames), context), [])

        def find_effects(frames: range) -> MaskResult:
            if all(masks.matte.get_window(frame).is_empty for frame in frames):
                return MaskResult(masks, [])
            return MaskResult(add_effects(shot, frames, masks, settings, context), [])

        masks, suspect_frames = self._run_mask_stage(
            stages.DROPOUTS, find_dropouts, masks, [shot.frames], shared, "hole"
        )
        space = replace(space, masks=masks)
        if space.has_keep_matte:
            masks, _ = self._run_mask_stage(stages.WIRES, find_wires, masks, blocks, shared)
        if settings.shadow or settings.effects != "off":
            masks, _ = self._run_mask_stage(stages.EFFECTS, find_effects, masks, blocks, ())
        if masks.matte is not space.masks.matte or masks.shade is not space.masks.shade:
            masks = derive_holes(masks, shot, shot.frames, settings.grow, settings.feather)
        return MaskResult(masks, suspect_frames)

    def measure_shared_grain(self, space: WorkingSpace, grey: GreyFrames) -> Grain:
        """Return the grain of a sequence with several chunks, from the motion of a few pairs."""
        pairs = PairMotions()
        for frames in list_grain_pairs(space):
            pair, first = self._estimate_motion(space.select_frames(frames), grey)[1], frames[0]
            pairs.grids[first], pairs.background[first] = pair.grids[first], pair.background[first]
            pairs.homographies[first] = pair.homographies[first]
        margin = calibration.PARAMETERS.max_fringe_width * space.scale
        background = MotionLayer(0, pairs, (pairs.background,), space.get_grid)
        return measure_grain(FrameCache(space, self.device, margin), background, self.context)

    def analyse_span(
        self, space: WorkingSpace, grey: GreyFrames, grain: Grain | None, span: Span
    ) -> Analysis | None:
        """Run the stages from motion to the choice of method, on `span` of a group's `space`.

        `grey` holds the frames that other spans have converted, and `grain` is measured if it is
        None. Returns None if `span` has a margin and does not suffice: what is inpainted or
        synthesised must agree over the sequence.
        """
        settings, context, space = self.settings, self.context, space.select_frames(span.frames)
        if span.margin and settings.method not in ("auto", "propagate"):
            return None
        grey, pairs = self._estimate_motion(space, grey)
        if not (screen := detect_screen_content(grey, pairs.homographies)).is_empty:
            space = exclude_screen_content(space, screen)
            grey, pairs = self._estimate_motion(space, GreyFrames(space, self.device))
        if span.margin and not is_revealed_nearby(grey.space, pairs.homographies, span):
            return None
        grey = replace(grey, space=space)
        planes = track_planes(self.planes, grey, pairs, context)
        pairs = impose_planes(pairs, planes, space.scale)
        images, layers, sources, grain = self._find_sources(space, grey, pairs, grain, span.targets)
        space = images.space
        if span.margin and measure_missing_areas(space, sources):
            return None
        reader = ViewReader(images, layers[0], self.allowed_frames, sources.fidelity)
        inputs = FillInputs(
            images,
            grey,
            layers,
            grain,
            partial(
                propagate_fill,
                images,
                layers,
                sources,
                grain,
                RigidLayerFinder(reader, planes, screen),
            ),
            self.allowed_frames,
            self.flow,
            QUALITY_PRESETS[settings.quality].patch_iterations,
            settings.neighbours,
        )
        method = FILL_METHODS[settings.method](inputs, context)
        if span.margin and not isinstance(method, PropagateMethod):
            return None
        frames = method.propagated_frames if isinstance(method, CloneMethod) else space.hole_frames
        inpaint_keyframes(
            images,
            grey,
            layers[0],
            sources,
            grain,
            frames,
            self.allowed_frames,
            self.model,
            context,
        )
        return Analysis(
            space, method, layers[0], grain, measure_paint_areas(space, sources, frames)
        )

    def _run_mask_stage(
        self,
        stage: Stage,
        function: Callable[[range], MaskResult],
        masks: HoleMasks,
        blocks: list[range],
        shared_inputs: object,
        *names: str,
    ) -> MaskResult:
        """Apply a stage that reads the plate, the input mattes and the masks `names`."""
        sequences = [getattr(masks, name) for name in ("matte", "keep", "avoid", "shade", *names)]
        shot = self.shot
        geometry = shot.display, shot.pixel_aspect, shot.colorspace, self.device.name

        def open_store(block: range) -> RecordStore:
            frames = [[self.plate_hashes[n], *(s.hash_mask(n) for s in sequences)] for n in block]
            key = stage.compute_key(self.key_controls, geometry, shared_inputs, frames)
            return self.context.cache.open_store("masks", key)

        return apply_mask_stage(masks, ((block, open_store(block)) for block in blocks), function)

    def _estimate_motion(
        self, space: WorkingSpace, converted: GreyFrames
    ) -> tuple[GreyFrames, PairMotions]:
        """Run the grey and motion stages, to which the hole is `HoleMasks.core`."""
        context, preset = self.context, QUALITY_PRESETS[self.settings.quality]
        space = replace(space, masks=replace(space.masks, hole=space.masks.core))
        grey = convert_to_grey(replace(converted, space=space), self.plate_hashes, context)
        pairs = estimate_motion(
            grey,
            self.flow,
            preset.alignment_steps,
            not self.allowed_frames.issuperset(space.frames),
            # Records have their own keys. The store only groups a plate's records for eviction.
            context.cache.open_store("motion", self.plate_hashes[self.shot.frames[0]]),
            partial(stages.MOTION.compute_key, self.key_controls),
            context,
        )
        return grey, pairs

    def _find_sources(
        self,
        space: WorkingSpace,
        grey: GreyFrames,
        pairs: PairMotions,
        grain: Grain | None,
        targets: range,
    ) -> tuple[FrameCache, tuple[MotionLayer, ...], Sources, Grain]:
        """Run the stages from layers to sources. The images' hole frames are `targets`."""
        device, context, preset = self.device, self.context, QUALITY_PRESETS[self.settings.quality]
        layers, occluders = build_layers(space, pairs, device, context)
        occluders = occlude_effects(space, occluders)
        layers = drop_leftover_layers(space, layers, occluders)
        fringe_width, grain = calibrate_subshot(space, layers[0], grain, device, context)
        if not space.masks.shade.is_empty:
            space = replace(space, plate=RelitPlate(space))
        clean_plates = {
            frame: blend_clean_plate(space, clip, frame, fringe_width, device)
            for frame, clip in self.clean_plates.items()
        }
        images = FrameCache(
            space.select_targets(targets), device, fringe_width, occluders, clean_plates
        )
        sources = select_sources(
            images, grey, layers, grain, self.allowed_frames, preset.source_count, context
        )
        return images, layers, sources, grain
