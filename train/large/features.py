"""Runs SigLIP 2's image tower, perhaps with an adapter, and keeps its features for the next run."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from safetensors import safe_open
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.nn import functional

from dropnet.arrays import Crops, Floats
from dropnet.files import sha256
from dropnet.images import load_crop
from dropnet.labelling.prompts import BANDS, Part
from dropnet.model.tower import PREFIX, Tensors, adapted, download_tower
from dropnet.train.network import DropNet, as_pixels, mixed_precision
from dropnet.train.recipe import Recipe

_BATCH = 16


class BandPooling(nn.Module):
    """Pools each band's patches apart, as `dropnet label` does, into embeddings of unit length."""

    def __init__(self, pool: nn.Module, grid: tuple[int, int], parts: Sequence[Part]) -> None:
        super().__init__()
        rows, columns = grid
        self.pool = pool
        self.spans = [slice(*(round(at * rows) * columns for at in BANDS[part])) for part in parts]

    def forward(self, patches: Tensor) -> Tensor:
        pooled = [self.pool(patches[:, span]) for span in self.spans]
        return torch.cat([functional.normalize(each, dim=1) for each in pooled], dim=1)


class Tower:
    """With `parts`, its features are those bands' embeddings. `cache` keeps them."""

    def __init__(
        self,
        recipe: Recipe,
        adapter: Tensors,
        outputs: int,
        cache: Path,
        parts: Sequence[Part] = (),
    ) -> None:
        self.recipe, self.adapter, self.cache = recipe, adapter, cache
        self.network, file = DropNet(recipe, outputs).eval(), download_tower()
        own = self.network.backbone
        weights = {name: torch.tensor(adapted(file, adapter, name)) for name in tensor_names(file)}
        own.load_state_dict(weights, strict=False)
        if parts:
            own.attn_pool = BandPooling(own.attn_pool, own.patch_embed.grid_size, parts)
            own.head = nn.Linear(len(parts) * own.head.in_features, outputs)

    @torch.no_grad()
    def features(self, paths: list[Path]) -> Floats:
        keys = [sha256(path.read_bytes()) for path in paths]
        with closing(sqlite3.connect(self.cache)) as store:
            store.execute("CREATE TABLE IF NOT EXISTS features (key PRIMARY KEY, value)")
            known = dict(store.execute("SELECT key, value FROM features"))
            new = [*{k: p for k, p in zip(keys, paths, strict=True) if k not in known}.items()]
            for start in track(range(0, len(new), _BATCH), "Running the tower"):
                own, files = zip(*new[start : start + _BATCH], strict=True)
                pixels = as_pixels(torch.from_numpy(load_crops(self.recipe, files)))
                with mixed_precision(pixels.device, self.recipe.bfloat16):
                    found = map(np.ndarray.tobytes, self.network(pixels).features.numpy())
                known |= (rows := dict(zip(own, found, strict=True)))
                with store:
                    store.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows.items())
        return np.stack([np.frombuffer(known[key], np.float32) for key in keys])


def adapter_in(parts: Path) -> Tensors:
    """The adapter within a shipped model's file of parts."""
    return {key: each for key, each in np.load(parts).items() if "." in key or key == "pos_embed"}


def tensor_names(tower: Path) -> list[str]:
    with safe_open(tower, "np") as file:
        keys = file.keys()
    return [key.removeprefix(PREFIX) for key in keys if key.startswith(PREFIX)]


def resized_positions(recipe: Recipe) -> Tensors:
    """The least that the tower needs for another input size. Nothing in it is trained."""
    size, patch = recipe.input_size, recipe.patch_size
    positions = torch.tensor(adapted(download_tower(), {}, "pos_embed"))
    grid = [size.height // patch, size.width // patch]
    resized = resample_abs_pos_embed(positions, grid, num_prefix_tokens=0)
    return {"pos_embed": resized.half().numpy()}


def load_crops(recipe: Recipe, paths: list[Path]) -> Crops:
    return np.stack([load_crop(p, recipe.input_size, trim=recipe.trim_padding) for p in paths])
