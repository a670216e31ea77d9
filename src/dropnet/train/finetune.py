"""Starts a network from a model folder, and makes that model the teacher of what it knows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dropnet.data.names import plain_name
from dropnet.errors import DropnetError
from dropnet.model_folder import ModelFolder
from dropnet.tagger import Tagger
from dropnet.train.checkpoint import load_strictly
from dropnet.train.distillation import Teacher
from dropnet.train.losses.base import Criterion
from dropnet.train.network import DropNet, Outputs

# In log odds, which a calibration's offsets do not affect. Weights in 8 bits move them by up to
# 0.35, and a wrong activation by 1.5 or more.
_MAX_DIFFERENCE = 0.8
_LEAST_SCORE = 1e-6


@torch.no_grad()
def load_model(
    network: DropNet, model: ModelFolder, attributes: Sequence[str], criterion: Criterion
) -> None:
    """Makes the network give the model's scores. Its other attributes keep their first weights."""
    file = model.weights()
    weights = {name: torch.tensor(values) for name, values in file.tensors.items()}
    stored_names = file.attributes
    theirs = {plain_name(name): at for at, name in enumerate(stored_names)}
    rows = [at for at, name in enumerate(attributes) if plain_name(name) in theirs]
    columns = [theirs[plain_name(attributes[row])] for row in rows]

    # The stored classifier gives log odds, and the network's must give what its loss expects.
    at_zero = criterion.log_odds(torch.zeros(len(attributes)))[rows]
    backbone = network.backbone_parameters()
    for name, own in network.named_parameters():
        if own not in backbone:
            stored = weights[name][columns].float() - (at_zero if own.ndim == 1 else 0)
            weights[name] = own.index_put(
                (torch.tensor(rows).long(),), stored / criterion.log_odds_scale
            )
    assert model.spec.weights
    load_strictly(network, weights, model.path / model.spec.weights.name)

    # Weights also fit a network that computes something else, as with another activation.
    size = model.spec.input_size
    ramp = torch.linspace(0, 255, size.height).round().view(1, 1, -1, 1)
    pixels = ramp.expand(1, 3, size.height, size.width)
    shared = [stored_names[column] for column in columns]
    expected = as_teacher(model, shared).predict(pixels).logits
    found = criterion.log_odds(network.eval()(pixels).logits)[:, rows].sigmoid().logit(_LEAST_SCORE)
    if not torch.allclose(found, expected, atol=_MAX_DIFFERENCE):
        raise DropnetError(
            f"With its weights, the network does not give the scores of {model.name}. If that "
            "model's recipe set an activation or a patch_size, set the same in this one."
        )


def as_teacher(model: ModelFolder, attributes: Sequence[str]) -> Teacher:
    """The model teaches these attributes through its graph, which may have more heads."""
    runner = Tagger(model.path.absolute(), device="cpu", precision="fp32").runner
    columns = [model.spec.attributes.index(name) for name in attributes]

    def predict(pixels: Tensor) -> Outputs:
        crops = pixels.round().byte().permute(0, 2, 3, 1).cpu().numpy()
        scores = torch.from_numpy(runner(np.ascontiguousarray(crops))[:, columns])
        return Outputs(scores.to(pixels.device).logit(_LEAST_SCORE), pixels[:, :0, 0, 0])

    return Teacher(model.spec.input_size, attributes, predict)
