"""What share of a training step the drop loss takes, forward and backward.

python benchmarks/loss_cost.py
"""

import time
from statistics import median

import numpy as np
import torch

from dropnet.train.checkpoint import Tallies
from dropnet.train.epoch_end import Examples
from dropnet.train.loop import new_state, train_step
from dropnet.train.losses import make_objective
from dropnet.train.losses.objective import Batch
from dropnet.train.network import DropNet
from dropnet.train.processes import Team, keep_freed_memory
from dropnet.train.recipe import read_recipe

CROPS, ATTRIBUTES, ROUNDS = 64, 30, 15


def share_of_step(loss: str) -> float:
    recipe, rows, draws = (
        read_recipe(None, epochs=6, loss=loss),
        np.arange(CROPS),
        np.random.default_rng(0),
    )
    labels = (draws.random((CROPS, ATTRIBUTES)) < 0.2).astype(np.float32)
    examples = Examples(draws.integers(0, 256, (CROPS, 128, 64, 3), np.uint8), labels, rows)
    objective = make_objective(recipe, [], labels.mean(axis=0))
    tallies = Tallies(torch.from_numpy(labels), 1)
    state = new_state(
        DropNet(recipe, ATTRIBUTES), objective, tallies, recipe, Team(torch.device("cpu"))
    )
    batch = Batch(torch.from_numpy(labels), tallies.testimony, epoch=5)
    logits = (3 * torch.randn(CROPS, ATTRIBUTES)).requires_grad_()
    shares = []
    for _ in range(ROUNDS):
        start = time.process_time()
        train_step(state, recipe, examples, rows, batch.epoch)
        middle = time.process_time()
        objective(logits, batch).loss.backward()
        shares.append((time.process_time() - middle) / (middle - start))
    return median(shares)


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    for name in ("ce", "drop", "robust"):
        print(f"{name}: {share_of_step(name):.2%} of a step")
