"""A large model ships without SigLIP 2's image tower, which its first use downloads.

In place of model.onnx, its folder holds `PARTS_FILE`: that graph's bytes with the tower's tensors
cut out, where each belongs, and perhaps an adapter (LoRA). Putting them back gives the same bytes
on every machine, so the shipped spec holds the graph's hash, as any other does.
"""

import hashlib
import io
import json
import logging
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from dropnet.errors import DropnetError, needs_extra
from dropnet.files import cache_folder, sha256, writable_cache, write_atomically
from dropnet.model.hub import hub_file
from dropnet.model.shipped_files import PARTS_FILE
from dropnet.model.spec import ModelFile

REPOSITORY = "timm/ViT-B-16-SigLIP2"
REVISION = "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa"
TOWER_FILE = "open_clip_model.safetensors"
_PREFIX = "visual.trunk."  # The file holds the text tower too.

Tensors = Mapping[str, NDArray[Any]]


def download_tower() -> Path:
    return hub_file(
        REPOSITORY,
        TOWER_FILE,
        REVISION,
        extra="large",
        notice=f"Downloading {REPOSITORY}, once. It is 1.5 GB.",
        advice="Without a network, use the model once on another machine, and copy the folder "
        "that it builds there.",
    )


def adapted(tower: Path, adapter: Tensors, name: str) -> NDArray[np.float32]:
    """One of the tower's tensors, which the adapter may replace, or change by a product."""
    if name in adapter:
        return adapter[name].astype(np.float32)
    with needs_extra("large"):
        from safetensors import safe_open

    with safe_open(tower, "np") as file:
        values: NDArray[np.float32] = file.get_tensor(_PREFIX + name)
    if f"{name}.up" not in adapter:
        return values
    up, down, rows, columns = (
        adapter[f"{name}.{part}"].astype(np.float32) for part in ("up", "down", "rows", "columns")
    )
    # `up` and `down` hold small integers, so no order of summing rounds their product.
    return values + (up @ down * rows[:, None] * columns).reshape(values.shape)


def without_tower(graph: bytes, tower: Path, adapter: Tensors, names: Iterable[str]) -> bytes:
    """Makes `PARTS_FILE`, by cutting out each named tensor that the graph holds."""
    cuts = {}
    for name in names:
        values = adapted(tower, adapter, name)
        for transposed in (False, True):
            if (at := graph.find((values.T if transposed else values).tobytes())) >= 0:
                cuts[at] = name, transposed, at + values.nbytes
    kept, gaps, end = bytearray(), [], 0
    for at, (name, transposed, next_end) in sorted(cuts.items()):
        kept += graph[end:at]
        gaps.append((len(kept), name, transposed))
        end = next_end
    arrays: dict[str, Any] = {
        "graph": np.frombuffer(kept + graph[end:], np.uint8),
        "gaps": json.dumps(gaps),
        "tower_sha256": _sha256_of(tower),
    }
    arrays.update(adapter)
    np.savez_compressed(content := io.BytesIO(), **arrays)
    return content.getvalue()


def built_graph(shipped: Path, file: ModelFile, model_hash: str) -> bytes:
    """The graph from the cache. Where it is missing or damaged there, the folder is built first."""
    built = cache_folder() / "models" / model_hash[:16] / shipped.resolve().name
    if (graph := _if_sound(built, file)) is not None:
        return graph
    from filelock import FileLock  # Here, since it imports asyncio.

    writable_cache(str(built.relative_to(cache_folder())))
    with FileLock(built.parent / "lock"):
        if (graph := _if_sound(built, file)) is not None:  # Another process has built it.
            return graph
        graph = _joined(shipped / PARTS_FILE, file)
        for other in shipped.iterdir():
            if other.is_file() and other.name not in (PARTS_FILE, file.name):
                write_atomically(built / other.name, other.read_bytes())
        write_atomically(built / file.name, graph)  # It comes last, and so vouches for the rest.
    logging.getLogger("dropnet").warning("Built the model folder %s", built)
    return graph


def _if_sound(folder: Path, file: ModelFile) -> bytes | None:
    path = folder / file.name
    return graph if path.is_file() and sha256(graph := path.read_bytes()) == file.sha256 else None


def _joined(path: Path, file: ModelFile) -> bytes:
    damaged = DropnetError(f"{path} is damaged or was replaced. Install or copy the model again.")
    try:
        parts = dict(np.load(io.BytesIO(path.read_bytes())))
        kept, gaps, expected = parts["graph"], json.loads(str(parts["gaps"])), parts["tower_sha256"]
    except (BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        raise damaged from error
    if _sha256_of(tower := download_tower()) != expected:
        raise DropnetError(
            f"{tower.resolve()} is not the tower that this model was made for. Delete it, and it "
            "is downloaded again."
        )
    joined, end = io.BytesIO(), 0
    for at, name, transposed in gaps:
        values = adapted(tower, parts, name)
        joined.writelines([kept[end:at].tobytes(), (values.T if transposed else values).tobytes()])
        end = at
    joined.write(kept[end:].tobytes())
    if sha256(graph := joined.getvalue()) != file.sha256:
        raise damaged
    return graph


def _sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
