"""The declaration of a pipeline stage, from which its cache key and invalidation are derived."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from cleanplate.engine.storage.hashing import hash_json


@dataclass(frozen=True)
class Stage:
    """Everything that the output of one stage depends on."""

    name: str
    version: int  # increment it when a code change alters the output
    inputs: tuple["Stage", ...] = ()  # the stages whose outputs it reads
    controls: tuple[str, ...] = ()  # the names of the controls that it reads
    parameters: tuple[object, ...] = ()  # its frozen tuning parameters

    def compute_key(self, controls: Mapping[str, object], *input_hashes: object) -> str:
        """Return the cache key for inputs that `input_hashes` (JSON values) identify by content.

        An upstream change that leaves this stage's inputs the same does not change the key.
        """
        values = {name: controls[name] for name in self.controls}
        parameters = msgspec.to_builtins(self.parameters)
        return hash_json([self.name, self.version, parameters, values, input_hashes])

    def compute_chained_key(self, controls: Mapping[str, object], *source_hashes: object) -> str:
        """Return a cache key that is available before any upstream stage has run.

        `source_hashes` (JSON values) identify the inputs of the whole pipeline.
        """
        keys = [stage.compute_key(controls) for stage in self.list_dependencies()]
        return hash_json([keys, source_hashes])

    def list_dependencies(self) -> list["Stage"]:
        """Return every upstream stage once, in execution order, followed by this stage."""
        upstream = {
            stage.name: stage for direct in self.inputs for stage in direct.list_dependencies()
        }
        return [*upstream.values(), self]
