"""The inputs that all steps of one segmentation share."""

from collections.abc import Mapping
from dataclasses import dataclass

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.motion.flow import FlowEstimator
from cleanplate.engine.segment.crops import CROP, CropSampler
from cleanplate.engine.storage.store import RecordStore
from cleanplate.onnx_models.runtime.session import Runtime
from cleanplate.onnx_models.sam2.build import SAM2_BUILD
from cleanplate.onnx_models.sam2.model import Sam2, load_sam2


@dataclass(frozen=True)
class SegmentInputs:
    """A scanned plate, and the models and settings to segment it with."""

    sampler: CropSampler
    frame_hashes: Mapping[int, str]  # by frame number
    subshots: list[range]
    quality: str  # "draft", "normal" or "best"
    flow: FlowEstimator
    runtime: Runtime
    context: ExecutionContext

    def load_model(self) -> Sam2:
        """Return SAM 2. Call this only on a cache miss: the first call opens its sessions."""
        return load_sam2(self.runtime)

    def open_store(self, *key: object) -> RecordStore:
        """Return the cache store for the JSON values `key`, these models and this display view."""
        models = SAM2_BUILD, self.runtime.identity, self.flow.identity
        sampling = self.sampler.view.identity, self.sampler.shot.pixel_aspect, CROP
        return self.context.cache.open_store(*key, models, sampling)
