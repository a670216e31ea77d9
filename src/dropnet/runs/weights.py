"""Moves a network's weights into and out of a run folder, and out of a model folder."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from msgspec.structs import replace

from dropnet.data.names import plain_name
from dropnet.distillation.teacher import LEAST_SCORE, Teacher
from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.model_folder import ModelFolder
from dropnet.runs.run_folder import WEIGHTS_FILE, Run
from dropnet.train.checkpoint import load_strictly
from dropnet.train.losses.base import Criterion
from dropnet.train.network import DropNet

# In log odds, which a calibration's offsets do not affect. Weights in 8 bits move them by up to
# 0.35, and a wrong activation by 1.5 or more.
_MAX_DIFFERENCE = 0.8


def write_weights(folder: Path, network: DropNet) -> None:
    network.fold_standardisation()
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_atomically(folder / WEIGHTS_FILE, safetensors.torch.save(weights))


def read_network(folder: Path, run: Run) -> DropNet:
    path = folder / WEIGHTS_FILE
    try:
        weights = safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise DropnetError(f"{path} is damaged: {error}.") from error
    recipe = replace(run.recipe, standardise_features=False)
    network = DropNet(recipe, len(run.vocabulary.attributes))
    load_strictly(network, weights, path)
    return network.eval()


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
    expected = Teacher.of_model(model, shared).predict(pixels).logits
    found = criterion.log_odds(network.eval()(pixels).logits)[:, rows].sigmoid().logit(LEAST_SCORE)
    if ((found - expected).abs() > _MAX_DIFFERENCE).any():  # An unknown colour is NaN.
        raise DropnetError(
            f"With its weights, the network does not give the scores of {model.name}. If that "
            "model's recipe set an activation or a patch_size, set the same in this one."
        )
