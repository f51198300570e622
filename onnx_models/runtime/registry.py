"""The pretrained checkpoints: where they come from, and how they are verified."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from cleanplate import directories
from cleanplate.errors import MachineError


@dataclass(frozen=True)
class Checkpoint:
    """One file of pretrained weights, pinned by revision and checksum."""

    repository: str  # on Hugging Face
    revision: str
    sha256: str
    file_name: str = "model.safetensors"

    @property
    def name(self) -> str:
        """The repository's name without its owner."""
        return self.repository.split("/")[1]

    def fetch_file(self, directory: Path | None = None) -> Path:
        """Return the verified file from `directory`, else CLEANPLATE_WEIGHTS, else Hugging Face."""
        local_directory = directory or os.environ.get("CLEANPLATE_WEIGHTS")
        path = (
            self._find_file(directories.expand_user(local_directory))
            if local_directory
            else self._download_file()
        )
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                raise MachineError(
                    f"{path} fails its checksum: replace it with {self._description}"
                )
        return path

    @property
    def _description(self) -> str:
        return (
            f"{self.file_name} from Hugging Face revision {self.revision[:8]} of {self.repository}"
        )

    def _find_file(self, directory: Path) -> Path:
        for path in directory / self.name / self.file_name, directory / self.file_name:
            if path.is_file():
                return path
        raise MachineError(
            f"no weights are in {directory / self.name}: put {self._description} there"
        )

    def _download_file(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, self.file_name, revision=self.revision))
        except Exception as error:  # the client's transports each raise their own types
            raise MachineError(
                f"cannot download the model ({type(error).__name__}): connect and try again, or "
                f"put {self._description} in a directory and set CLEANPLATE_WEIGHTS to it"
            ) from error


SAM2 = Checkpoint(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
)
RESNET = Checkpoint(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
)
LAMA = Checkpoint(  # Apache-2.0. The checksum is that of the file in OpenCV's model zoo.
    "opencv/inpainting_lama",
    "main",
    "7df918ac3921d3daf0aae1d219776cf0dc4e4935f035af81841b40adcf74fdf2",
    "inpainting_lama_2025jan.onnx",
)
