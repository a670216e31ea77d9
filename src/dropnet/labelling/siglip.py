"""SigLIP 2, which embeds images and texts in one space. The only file here that needs PyTorch."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers
import torch
from open_clip import CustomTextCLIP
from open_clip.tokenizer import canonicalize_text
from safetensors.torch import load_file
from torch.nn.functional import normalize

from dropnet.arrays import Crops, Floats, InputSize
from dropnet.errors import DropnetError
from dropnet.labelling.prompts import BANDS


class Siglip:
    """Both towers of a model in OpenCLIP's format. Embeddings have unit length."""

    def __init__(self, config: Path, weights: Path, tokenizer: Path, device: str) -> None:
        self.device = _choose_device(device)
        self._dtype = torch.bfloat16 if _has_bfloat16(self.device) else torch.float32
        try:
            settings = json.loads(config.read_bytes())["model_cfg"]
            settings.pop("custom_text")
            with torch.device("meta"):  # Random weights would take seconds to draw.
                model = CustomTextCLIP(**settings)
            model.load_state_dict(load_file(weights), assign=True)
            loaded = tokenizers.Tokenizer.from_file(str(tokenizer))
        except Exception as error:  # The tokenizer raises nothing more specific.
            raise DropnetError(
                f"{weights.parent} is damaged, or holds no SigLIP 2 in OpenCLIP's format "
                f"({str(error)[:200]}). Download it again."
            ) from error
        for module in model.modules():
            if isinstance(module, torch.nn.GELU):
                module.approximate = "tanh"  # As it was trained. The image tower's config omits it.
        model.eval().to(self.device, self._dtype)
        self._image_tower, self._text_tower = model.visual.trunk, model.text
        self.size = InputSize(*self._image_tower.patch_embed.img_size)
        # Python 3.10 gets a release from before 1.0, which encodes without being compiled.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    @torch.inference_mode()
    def embed_crops(self, crops: Crops) -> Floats:
        """Returns [N, parts, D], with one embedding for each of `BANDS`.

        The tower runs once. Its attention pooling then reads only one band's patches at a time,
        so that the colour of the trousers is not taken for that of the shirt.
        """
        pixels = torch.from_numpy(crops).to(self.device).permute(0, 3, 1, 2) / 127.5 - 1
        patches = self._image_tower.forward_features(pixels.to(self._dtype))
        rows, columns = self._image_tower.patch_embed.grid_size
        pooled = [
            self._image_tower.attn_pool(
                patches[:, round(top * rows) * columns : round(bottom * rows) * columns]
            )
            for top, bottom in BANDS.values()
        ]
        return _unit_length(torch.stack(pooled, dim=1))

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Returns [N, D]."""
        ids = np.zeros((len(texts), self._text_tower.context_length), np.int64)  # 0 pads.
        for row, text in zip(ids, texts, strict=True):
            tokens = self._tokenizer.encode(canonicalize_text(text)).ids
            if len(tokens) > len(row):
                raise DropnetError(
                    f"SigLIP 2 reads at most {len(row)} tokens, and {text!r} has {len(tokens)}. "
                    "Shorten the description."
                )
            row[: len(tokens)] = tokens
        return _unit_length(self._text_tower(torch.from_numpy(ids).to(self.device)))


def _unit_length(embeddings: torch.Tensor) -> Floats:
    return normalize(embeddings.float(), dim=-1).cpu().numpy()


def _choose_device(asked: str) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise DropnetError("PyTorch finds no CUDA GPU. Leave out --device to use the CPU.")
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def _has_bfloat16(device: str) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    can_tell = hasattr(torch.cpu, "get_capabilities")  # Older releases cannot.
    return can_tell and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
