"""DropNet: a backbone from timm, with one output for each attribute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dropnet.arrays import Crops, Floats
from dropnet.errors import DropnetError, unknown_name
from dropnet.spec import InputSize
from dropnet.train.mixed_precision import speed_up_bfloat16
from dropnet.train.noise import add_training_noise
from dropnet.train.recipe import Recipe


class DropNet(nn.Module):
    mean: Tensor
    std: Tensor
    predicts_roughly = False  # in bfloat16, which is enough for a teacher

    def __init__(self, recipe: Recipe, attributes: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.backbone = _backbone(recipe, attributes, pretrained)
        add_training_noise(self.backbone, recipe.augmentation.noise)
        if recipe.bfloat16:
            speed_up_bfloat16(self.backbone)
        for name in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[name])
            self.register_buffer(name, 255 * values.view(1, 3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """pixels: float [N, 3, H, W], RGB from 0 to 255. Returns logits [N, A]."""
        logits: Tensor = self.backbone(self.normalised(pixels))
        return logits

    def normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def classifier_weights(self) -> set[nn.Parameter]:
        found = self.backbone.get_classifier()
        classifiers = found if isinstance(found, tuple) else (found,)  # A distilled one has two.
        return set(nn.ModuleList(classifiers).parameters())

    def linear_classifier(self, needed_by: str) -> nn.Linear:
        classifier = self.backbone.get_classifier()
        if not isinstance(classifier, nn.Linear):
            raise DropnetError(f"{needed_by} needs a backbone that ends in one linear layer.")
        return classifier

    def freeze_until(self, name: str) -> None:
        """Fixes the weights ahead of the backbone's module of this name. No name fixes none."""
        modules = dict(self.backbone.named_modules())
        if name not in modules:
            raise unknown_name("module", name, [key for key in modules if key.count(".") < 2])
        for key, module in modules.items():
            if key == name:
                return
            for weights in module.parameters(recurse=False):
                weights.requires_grad = False

    @contextmanager
    def watching_features(self) -> Iterator[list[Tensor]]:
        """Gathers what the classifier reads, batch by batch."""
        batches: list[Tensor] = []
        classifier = self.backbone.get_classifier()
        with classifier.register_forward_pre_hook(
            lambda _, read: batches.append(read[0].flatten(1))
        ):
            yield batches

    @torch.no_grad()
    def start_at(self, prior_logits: Tensor) -> None:
        """Makes the first scores the priors, so that early steps do not wreck the backbone."""
        classifier = self.backbone.get_classifier()
        if isinstance(classifier, nn.Linear) and classifier.bias is not None:
            nn.init.normal_(classifier.weight, std=0.01)
            classifier.bias.copy_(prior_logits)

    @torch.no_grad()
    def shift_outputs(self, amounts: Tensor) -> None:
        classifier = self.backbone.get_classifier()
        if isinstance(classifier, nn.Linear) and classifier.bias is not None:
            classifier.bias.add_(amounts)

    @torch.no_grad()
    def check_input(self, size: InputSize) -> None:
        try:
            self.eval()(self.mean.expand(1, 3, size.height, size.width))
        except (AssertionError, RuntimeError) as error:
            raise DropnetError(
                f"The backbone cannot take crops {size.height} high and {size.width} wide: "
                f"{error}\nSet input_size in the recipe, or choose another backbone."
            ) from error

    @torch.no_grad()
    def predict(self, crops: Crops) -> Floats:
        """Logits [N, A], in full precision, as the exported graph computes them."""
        self.eval()
        batches = (crops[start : start + 64] for start in range(0, len(crops), 64))
        with torch.autocast(self.mean.device.type, torch.bfloat16, self.predicts_roughly):
            logits = [self(as_pixels(to_device(batch, self.mean.device))) for batch in batches]
        return torch.cat(logits).float().cpu().numpy()


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(array)).to(device, non_blocking=True)


def as_pixels(crops: Tensor) -> Tensor:
    """From uint8 [N, H, W, 3] to the network's input."""
    return crops.float().permute(0, 3, 1, 2)


def _backbone(recipe: Recipe, attributes: int, pretrained: bool) -> Any:
    name = recipe.backbone.removeprefix("timm/")
    # Also keeps a run folder from naming a hub repository or a local path.
    if not timm.is_model(name) or ":" in name:
        raise DropnetError(f"timm has no backbone named {name!r}. Try resnet18 or resnet50.")
    options: dict[str, Any] = {"num_classes": attributes, "drop_rate": recipe.dropout}
    if recipe.weights_file:
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": recipe.weights_file}
    if recipe.patch_size and (size := recipe.input_size):
        options |= {"patch_size": recipe.patch_size, "img_size": (size.height, size.width)}
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub's client raises its own types.
        raise DropnetError(
            f"The backbone {name} cannot be loaded: {error}\nPretrained weights come from "
            "huggingface.co. To start without them, set pretrained = false in the recipe."
        ) from error
