"""DropNet: a backbone from timm, with one output for each attribute."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor, nn

from dropnet.arrays import Crops, Floats, InputSize
from dropnet.errors import DropnetError, unknown_name
from dropnet.train.cpu import speed_up_bfloat16
from dropnet.train.recipe import Recipe

PREDICTION_BATCH = 128
_NOISE_DRAWS = 8
_NOISE_MAX_POSITIONS = 144  # On larger feature maps noise costs much time, and averages out anyway.


class Outputs(NamedTuple):
    logits: Tensor  # [N, A]
    features: Tensor  # [N, F]: what the classifier reads. F is 0 unless that is one linear layer


class DropNet(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, attributes: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.backbone = _backbone(recipe, attributes, pretrained)
        for name in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[name])
            self.register_buffer(name, 255 * values.view(1, 3, 1, 1))
        self.frozen_statistics = False  # Batch norms then keep theirs in training too.
        self.standardise: nn.Module = nn.Identity()
        if recipe.standardise_features:
            self.standardise = _Standardise(self.feature_count("standardise_features"))
        if recipe.bfloat16:
            speed_up_bfloat16(self.backbone)
        for layer in self._batch_norms() if recipe.augmentation.noise else ():
            layer.register_forward_pre_hook(partial(_add_noise, recipe.augmentation.noise))

    def forward(self, pixels: Tensor) -> Outputs:
        """pixels: float [N, 3, H, W], RGB from 0 to 255."""
        normalised = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        maps = self.backbone.forward_features(normalised)
        if self.classifier is None:
            return Outputs(self.backbone.forward_head(maps).float(), pixels[:, :0, 0, 0])
        features = self.standardise(self.backbone.forward_head(maps, pre_logits=True).float())
        with torch.autocast(pixels.device.type, enabled=False):
            return Outputs(self.classifier(features), features)

    def train(self, mode: bool = True) -> "DropNet":
        super().train(mode)
        for layer in self._batch_norms() if self.frozen_statistics else ():
            layer.eval()
        return self

    @property
    def classifier(self) -> nn.Linear | None:
        """The last layer, unless the backbone ends in a convolution or in several heads."""
        layer = self.backbone.get_classifier()
        return layer if isinstance(layer, nn.Linear) and layer.bias is not None else None

    def feature_count(self, needed_by: str) -> int:
        if self.classifier is None:
            raise DropnetError(f"{needed_by} needs a backbone that ends in one linear layer.")
        return self.classifier.in_features

    def backbone_parameters(self) -> set[nn.Parameter]:
        """Returns all parameters but the classifier's."""
        found = self.backbone.get_classifier()
        heads = nn.ModuleList(found if isinstance(found, tuple) else (found,))
        return set(self.parameters()) - set(heads.parameters())

    def freeze_until(self, name: str) -> None:
        """Freezes the weights ahead of the backbone's module of this name. No name freezes none."""
        modules = dict(self.backbone.named_modules())
        if name not in modules:
            raise unknown_name("module", name, [key for key in modules if key.count(".") < 2])
        for key, module in modules.items():
            if key == name:
                return
            for weights in module.parameters(recurse=False):
                weights.requires_grad = False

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
    def start_classifier_at(self, outputs: Tensor) -> None:
        """Makes the first outputs the priors, so that early steps do not wreck the backbone."""
        if self.classifier is not None:
            nn.init.normal_(self.classifier.weight, std=0.01)
            self.classifier.bias.copy_(outputs)

    @torch.no_grad()
    def adopt_statistics(self, pixels: Tensor) -> None:
        """Gives each batch norm the statistics of these crops, without changing any output.

        Otherwise the first training batch replaces the pretrained statistics. On small crops the
        two are far apart, and that wipes out most pretrained features.
        """

        def adopt(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            variance, mean = torch.var_mean(inputs[0].float(), dim=(0, 2, 3), correction=0)
            gain = layer.weight / (layer.running_var + layer.eps).sqrt()
            layer.bias += gain * (mean - layer.running_mean)
            layer.weight.copy_(gain * (variance + layer.eps).sqrt())
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)

        with ExitStack() as hooks:
            for layer in self._batch_norms():
                hooks.enter_context(layer.register_forward_pre_hook(adopt))
            self.eval()(pixels)

    @torch.no_grad()
    def fit_standardisation(self, pixels: Tensor) -> None:
        """Gives the features mean 0 and variance 1 on these crops, if the recipe asks for that."""
        if isinstance(self.standardise, _Standardise):
            features = self.eval()(pixels).features
            self.standardise.mean.copy_(features.mean(0))
            self.standardise.std.copy_(features.std(0).clamp(min=1e-3))

    @torch.no_grad()
    def fold_standardisation(self) -> None:
        """Moves it into the classifier, so that the backbone alone gives the same logits."""
        if isinstance(self.standardise, _Standardise) and self.classifier is not None:
            self.classifier.weight.div_(self.standardise.std)
            self.classifier.bias.sub_(self.classifier.weight @ self.standardise.mean)
            self.standardise = nn.Identity()

    def predict(self, crops: Crops) -> Floats:
        """Returns logits [N, A] in full precision, as the exported graph computes them."""
        starts = range(0, len(crops), PREDICTION_BATCH)
        batches = (torch.from_numpy(np.array(crops[at : at + PREDICTION_BATCH])) for at in starts)
        return self.logits_of(as_pixels(batch.to(self.mean.device)) for batch in batches)

    @torch.no_grad()
    def logits_of(self, batches: Iterable[Tensor]) -> Floats:
        return torch.cat([self.eval()(pixels).logits for pixels in batches]).cpu().numpy()

    def _batch_norms(self) -> list[nn.BatchNorm2d]:
        return [layer for layer in self.modules() if isinstance(layer, nn.BatchNorm2d)]


class _Standardise(nn.Module):
    """Features such as SigLIP's have a large mean and a small spread, on which a head is slow."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("std", torch.ones(features))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


def as_pixels(crops: Tensor) -> Tensor:
    """Turns uint8 [N, H, W, 3] into the network's input."""
    return crops.float().permute(0, 3, 1, 2)


def mixed_precision(device: torch.device, on_cpu: bool) -> torch.autocast:
    """Autocasts to bfloat16 on a GPU that has it, and on a CPU if asked."""
    enabled = (
        torch.cuda.get_device_capability(device) >= (8, 0) if device.type == "cuda" else on_cpu
    )
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def _add_noise(strength: float, layer: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Adds noise ahead of a batch norm. A network that ignores it also ignores INT8's rounding."""
    [values] = inputs
    crops, channels, height, width = values.shape
    if not layer.training or height * width > _NOISE_MAX_POSITIONS:
        return None
    # Random numbers are slow on a CPU, so crops share a few draws, in channels-last order.
    draws = torch.randn(_NOISE_DRAWS, height, width, channels, device=values.device)
    noise = (draws * (strength * layer.running_var.sqrt())).to(values.dtype)
    noise = noise.repeat(-(-crops // _NOISE_DRAWS), 1, 1, 1)[:crops]
    return values + torch.permute(noise, (0, 3, 1, 2))


def _backbone(recipe: Recipe, attributes: int, pretrained: bool) -> Any:
    name = recipe.backbone.removeprefix("timm/")
    # Also keeps a run folder from naming a hub repository or a local path.
    if not timm.is_model(name) or ":" in name:
        raise DropnetError(f"timm has no backbone named {name!r}. Try resnet18 or resnet50.")
    source = {"hf_hub_id": recipe.weights_repository, "hf_hub_filename": recipe.weights_file}
    options: dict[str, Any] = {
        "num_classes": attributes,
        "drop_rate": recipe.dropout,
        "act_layer": recipe.activation or None,  # timm leaves out an option that is None.
        "pretrained_cfg_overlay": {key: value for key, value in source.items() if value},
    }
    if recipe.patch_size and (size := recipe.input_size):
        options |= {"patch_size": recipe.patch_size, "img_size": (size.height, size.width)}
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub's client raises its own types.
        raise DropnetError(
            f"The backbone {name} cannot be loaded: {error}\nPretrained weights come from "
            "huggingface.co. To start without them, set pretrained = false in the recipe."
        ) from error
