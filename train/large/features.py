"""Runs SigLIP 2's image tower with an adapter, and keeps its features for the next run."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from rich.progress import track

from dropnet.arrays import Crops, Floats
from dropnet.files import sha256
from dropnet.images import load_crop
from dropnet.model.tower import Tensors, adapted, download_tower
from dropnet.train.network import DropNet, as_pixels, mixed_precision
from dropnet.train.recipe import Recipe

_BATCH = 16


def adapted_network(recipe: Recipe, adapter: Tensors, outputs: int) -> DropNet:
    network, tower = DropNet(recipe, outputs).eval(), download_tower()
    weights = {name: torch.tensor(adapted(tower, adapter, name)) for name in tower_names(network)}
    network.backbone.load_state_dict(weights, strict=False)
    return network


def tower_names(network: DropNet) -> list[str]:
    return [name for name in network.backbone.state_dict() if not name.startswith("head.")]


def load_crops(recipe: Recipe, paths: list[Path]) -> Crops:
    return np.stack([load_crop(p, recipe.input_size, trim=recipe.trim_padding) for p in paths])


@torch.no_grad()
def features_of(network: DropNet, recipe: Recipe, paths: list[Path], cache: Path) -> Floats:
    keys = [sha256(path.read_bytes()) for path in paths]
    with closing(sqlite3.connect(cache)) as store:
        store.execute("CREATE TABLE IF NOT EXISTS features (key PRIMARY KEY, value)")
        known = dict(store.execute("SELECT key, value FROM features"))
        new = [*{k: p for k, p in zip(keys, paths, strict=True) if k not in known}.items()]
        for start in track(range(0, len(new), _BATCH), "Running the tower"):
            own, files = zip(*new[start : start + _BATCH], strict=True)
            pixels = as_pixels(torch.from_numpy(load_crops(recipe, files)))
            with mixed_precision(pixels.device, recipe.bfloat16):
                found = map(np.ndarray.tobytes, network(pixels).features.numpy())
            known |= (rows := dict(zip(own, found, strict=True)))
            with store:
                store.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows.items())
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])
