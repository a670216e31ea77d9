"""A large model ships without SigLIP 2's image tower, which its first use downloads.

In place of its graphs, its folder holds `PARTS_FILE`: their bytes with the tower's tensors cut out,
where each belongs, and perhaps an adapter (LoRA). Putting them back gives the same bytes on every
machine, so the shipped spec holds the graphs' hashes, as any other does.
"""

import hashlib
import io
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Mapping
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
PREFIX = "visual.trunk."  # The file holds the text tower too.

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
        values: NDArray[np.float32] = file.get_tensor(PREFIX + name)
    if f"{name}.up" not in adapter:
        return values
    up, down, rows, columns = (
        adapter[f"{name}.{part}"].astype(np.float32) for part in ("up", "down", "rows", "columns")
    )
    # `up` and `down` hold small integers, so no order of summing rounds their product.
    return values + (up @ down * rows[:, None] * columns).reshape(values.shape)


def in_8_bits(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The integers of a matrix [inputs, outputs], and each output's scale.

    The sum of each pair of inputs fits too, so that no CPU's fast kernels saturate.
    """
    peaks = np.abs(np.vstack([matrix, matrix[::2] + matrix[1::2]])).max(axis=0)
    scales = peaks.clip(min=np.finfo(np.float32).tiny) / np.float32(127)
    return np.rint(matrix / scales).astype(np.int8), scales


# The forms in which a graph may hold one of the tower's tensors.
_FORMS: tuple[Callable[[NDArray[np.float32]], NDArray[Any]], ...] = (
    lambda values: values,
    lambda values: values.T,
    lambda values: in_8_bits(values.T)[0],
    lambda values: in_8_bits(values.T)[1],
)


def without_tower(
    graphs: Mapping[str, bytes], tower: Path, adapter: Tensors, names: Iterable[str]
) -> bytes:
    """Makes `PARTS_FILE`, by cutting each named tensor out of the graph of each precision."""
    cuts: dict[str, dict[int, tuple[str, int, int]]] = {precision: {} for precision in graphs}
    for name in names:
        values = adapted(tower, adapter, name)
        for form, formed in enumerate(_FORMS if values.ndim == 2 else _FORMS[:2]):
            content = formed(values).tobytes()
            for precision, graph in graphs.items():
                if (at := graph.find(content)) >= 0:
                    cuts[precision][at] = name, form, at + len(content)
    arrays: dict[str, Any] = {"tower_sha256": _sha256_of(tower), **adapter}
    for precision, graph in graphs.items():
        kept, gaps, end = bytearray(), [], 0
        for at, (name, form, next_end) in sorted(cuts[precision].items()):
            kept += graph[end:at]
            gaps.append((len(kept), name, form))
            end = next_end
        arrays[f"{precision}_graph"] = np.frombuffer(kept + graph[end:], np.uint8)
        arrays[f"{precision}_gaps"] = json.dumps(gaps)
    np.savez_compressed(parts := io.BytesIO(), **arrays)
    return parts.getvalue()


def built_graph(
    shipped: Path, files: Mapping[Any, ModelFile], precision: str, model_hash: str
) -> bytes:
    """The graph from the cache. Where it is missing or damaged there, the folder is built first."""
    built = cache_folder() / "models" / model_hash[:16] / shipped.resolve().name
    if (graph := _if_sound(built, files[precision])) is not None:
        return graph
    from filelock import FileLock  # Here, since it imports asyncio.

    writable_cache(str(built.relative_to(cache_folder())))
    with FileLock(built.parent / "lock"):
        if (graph := _if_sound(built, files[precision])) is not None:  # Another process built it.
            return graph
        graphs = _joined(shipped / PARTS_FILE, files)
        for other in shipped.iterdir():
            if other.is_file() and other.name != PARTS_FILE:
                write_atomically(built / other.name, other.read_bytes())
        for each in sorted(graphs, key=precision.__eq__):  # The last vouches for the rest.
            write_atomically(built / files[each].name, graphs[each])
    logging.getLogger("dropnet").warning("Built the model folder %s", built)
    return graphs[precision]


def _if_sound(folder: Path, file: ModelFile) -> bytes | None:
    path = folder / file.name
    return graph if path.is_file() and sha256(graph := path.read_bytes()) == file.sha256 else None


def _joined(path: Path, files: Mapping[str, ModelFile]) -> dict[str, bytes]:
    damaged = DropnetError(f"{path} is damaged or was replaced. Install or copy the model again.")
    try:
        parts = dict(np.load(io.BytesIO(path.read_bytes())))
        expected = parts["tower_sha256"]
        cut = {key: (parts[f"{key}_graph"], json.loads(str(parts[f"{key}_gaps"]))) for key in files}
    except (BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        raise damaged from error
    if _sha256_of(tower := download_tower()) != expected:
        raise DropnetError(
            f"{tower.resolve()} is not the tower that this model was made for. Delete it, and it "
            "is downloaded again."
        )
    graphs = {}
    for precision, (kept, gaps) in cut.items():
        joined, end = io.BytesIO(), 0
        for at, name, form in gaps:
            values = _FORMS[form](adapted(tower, parts, name))
            joined.writelines([kept[end:at].tobytes(), values.tobytes()])
            end = at
        joined.write(kept[end:].tobytes())
        graphs[precision] = joined.getvalue()
        if sha256(graphs[precision]) != files[precision].sha256:
            raise damaged
    return graphs


def _sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
