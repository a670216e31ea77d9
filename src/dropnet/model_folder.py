"""Finding and opening a model folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dropnet.errors import DropnetError
from dropnet.files import sha256
from dropnet.model.migration import read_spec
from dropnet.model.shipped_files import MODELS, PARTS_FILE, shipped_models
from dropnet.model.spec import ModelFile, ModelSpec

if TYPE_CHECKING:
    from dropnet.model.weights import Weights

SPEC_FILE = "spec.json"


@dataclass(frozen=True)
class ModelFolder:
    """A model on disk: its spec, and readers for the files that the spec lists."""

    name: str
    path: Path
    spec: ModelSpec
    model_hash: str = ""  # The SHA-256 of spec.json, which holds the hashes of the other files.

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "ModelFolder":
        """`model` is a shipped model's name, or a folder. A name always means the shipped one."""
        shipped = shipped_models(large=True)
        path = MODELS / model if model in shipped else Path(model).expanduser()
        if (path / "run.json").is_file():
            raise DropnetError(
                f"{path} is a run folder. Make a model of it: dropnet export {path} --out MODEL_DIR"
            )
        if not (path / SPEC_FILE).is_file():
            if any(path.glob("model*.onnx")):
                raise _missing(path / SPEC_FILE)
            raise DropnetError(
                f"There is no model {os.fspath(model)!r}. Give a folder that holds {SPEC_FILE}, "
                f"or a shipped model: {', '.join(shipped)}."
            )
        spec = read_spec(path / SPEC_FILE)
        folder = cls(path.resolve().name, path, spec, sha256((path / SPEC_FILE).read_bytes()))
        if "fp32" not in folder.precisions:
            raise DropnetError(
                f"{path / SPEC_FILE} is damaged: it does not say that the fp32 file passed "
                "parity. Restore it from a copy."
            )
        return folder

    def location(self) -> str:
        """What opens this model again: from any working folder, and a shipped one anywhere."""
        return self.name if self.path == MODELS / self.name else os.fspath(self.path.resolve())

    @property
    def precisions(self) -> list[str]:
        """Those whose file passed parity."""
        parity = self.spec.parity
        return [name for name in self.spec.files if name in parity and parity[name].passed]

    @property
    def lacks_tower(self) -> bool:
        """If so, the first call of `graph` downloads it, and builds the graph in the cache."""
        return (self.path / PARTS_FILE).is_file()

    def graph(self, precision: str) -> bytes:
        """The ONNX file of that precision, checked against its hash."""
        if precision not in self.precisions:
            raise DropnetError(
                f"The model {self.name} has no {precision} file that passed parity. "
                f"It has: {', '.join(self.precisions)}."
            )
        if not self.lacks_tower:
            return self.read(next(f for name, f in self.spec.files.items() if name == precision))
        from dropnet.model.tower import built_graph  # Here, since few models need it.

        return built_graph(self.path, self.spec.files, precision, self.model_hash)

    def weights(self) -> "Weights":
        """The PyTorch weights to fine-tune from, checked against their hash."""
        if self.spec.weights is None:
            raise DropnetError(
                f"The model {self.name} has no weights to fine-tune from. Export its run again, "
                "with this version: dropnet export RUN --out MODEL_DIR"
            )
        from dropnet.model.weights import Weights  # Here, since safetensors is optional.

        return Weights.from_bytes(self.read(self.spec.weights), self.spec.classifier_layers)

    def read(self, file: ModelFile) -> bytes:
        """A file that the spec lists, checked against its hash."""
        path = self.path / file.name
        if not path.is_file():
            raise _missing(path)
        content = path.read_bytes()
        if sha256(content) != file.sha256:
            raise DropnetError(
                f"{path} does not match its hash in {SPEC_FILE}: it is damaged or was replaced. "
                "Copy or export the model again."
            )
        return content


def _missing(file: Path) -> DropnetError:
    return DropnetError(f"{file} is missing. Copy the whole model folder again.")
