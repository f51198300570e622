"""Build SAM 2's ONNX files from its checkpoint, once for each install."""

import io
import uuid
from pathlib import Path

from cleanplate import directories
from cleanplate.errors import MachineError
from cleanplate.onnx_models.runtime.registry import SAM2

GRAPHS_VERSION = 2  # increment when a change to graphs.py alters the built files
SAM2_BUILD = f"{SAM2.name}-{SAM2.sha256[:12]}-{GRAPHS_VERSION}"  # directory name and cache key
TABLES_FILE_NAME = "tables.npz"


def get_graph_path(directory: Path, name: str, quantized: bool) -> Path:
    """Return the path of the graph `name`, a key of `graphs.GRAPH_BUILDERS`."""
    return directory / f"{name}-{'int8' if quantized else 'float'}.onnx"


def prepare_graphs(weights_directory: Path | None = None) -> Path:
    """Return the directory of SAM 2's graphs, building them first if they are missing.

    `weights_directory` holds the checkpoint, for a machine with no network.
    """
    roots = directories.get_data_directory(), directories.get_user_cache_directory()
    candidates = [root / "models" / SAM2_BUILD for root in roots]
    for directory in candidates:
        if (directory / TABLES_FILE_NAME).exists():
            return directory
    checkpoint_path = SAM2.fetch_file(weights_directory)
    for directory in candidates:
        try:
            _write_graphs(checkpoint_path, directory)
            return directory
        except OSError as error:
            reason = error.strerror
    raise MachineError(
        f"cannot write the model into {candidates[0].parent} ({reason}): "
        "set CLEANPLATE_DATA to a writable directory"
    )


def _write_graphs(checkpoint_path: Path, directory: Path) -> None:
    """Write the tables last: they mark a complete build, so builds may race or be interrupted."""
    import numpy as np
    from safetensors.numpy import load_file

    from cleanplate.onnx_models.runtime.graph import Graph
    from cleanplate.onnx_models.runtime.weights import Weights
    from cleanplate.onnx_models.sam2.graphs import GRAPH_BUILDERS, extract_tables

    directory.mkdir(parents=True, exist_ok=True)
    weights = Weights(load_file(checkpoint_path))
    for name, build_graph in GRAPH_BUILDERS.items():
        for quantized in False, True:
            path = get_graph_path(directory, name, quantized)
            _write_atomically(path, build_graph(Graph(quantized), weights))
    tables = io.BytesIO()
    np.savez(tables, allow_pickle=False, **extract_tables(weights))
    _write_atomically(directory / TABLES_FILE_NAME, tables.getvalue())


def _write_atomically(path: Path, content: bytes) -> None:
    # Not from a TemporaryDirectory: on Windows its owner-only ACL would survive the rename.
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial_path.write_bytes(content)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
