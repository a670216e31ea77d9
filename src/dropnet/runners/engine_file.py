"""An engine on disk: TensorRT's plain file, and our record of it in `FILE.json`."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from dropnet.errors import DropnetError
from dropnet.files import sha256, write_atomically
from dropnet.model.spec import Parity, document_bytes, read_document
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_library import LibraryName

FORMAT_VERSION = 1
Precision = Literal["fp32", "fp16", "int8"]


class Target(Struct, frozen=True):
    """What an engine is tied to."""

    library: LibraryName | Literal["onnxruntime"]
    version: str
    architecture: str  # as in sm86
    platform: str = f"{platform.system()}-{platform.machine()}".lower()

    def __str__(self) -> str:
        return f"{self.library} {self.version} on {self.architecture}, {self.platform}"


class Verification(Struct, frozen=True):
    gpu: str
    parity: Parity
    crops_per_second: float


class EngineRecord(Struct, frozen=True):
    format_version: int
    model_sha256: str
    engine_sha256: str
    precision: Precision
    target: Target
    max_batch: int
    verified: Verification | Literal["unverified"]
    planar: bool = True  # Whether it takes float32 [N, 3, H, W], and not uint8 [N, H, W, 3].
    masks_colours: bool = False  # Whether its graph ends in the colour mask.

    def lacks_mask_for(self, model: ModelFolder) -> bool:
        return bool(model.spec.needs_colour) and not self.masks_colours


@dataclass(frozen=True)
class Engine:
    plan: bytes
    record: EngineRecord

    @classmethod
    def read(cls, path: Path, model: ModelFolder) -> "Engine":
        """Runs nothing. Refuses a damaged engine, and one made from another model."""
        if not path.is_file():
            raise DropnetError(f"There is no engine file {path}.")
        record = read_record(path)
        if record.model_sha256 != model_hash(model):
            raise DropnetError(
                f"{path} was built from another model than {model.name}, or from other "
                "thresholds. Build it again with dropnet engine."
            )
        plan = path.read_bytes()
        if sha256(plan) != record.engine_sha256:
            raise DropnetError(
                f"{path} does not match its record: it is damaged or was replaced. "
                "Build it again with dropnet engine."
            )
        return cls(plan, record)

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.plan)
        write_atomically(record_path(path), document_bytes(self.record))


def read_masked_engine(path: Path, model: ModelFolder) -> Engine:
    """Reads an engine whose own scores are to be checked or deployed."""
    engine = Engine.read(path, model)
    if engine.record.lacks_mask_for(model):
        raise DropnetError(
            f"{path} would give colours to crops that have none. Build it again with "
            "dropnet engine."
        )
    return engine


def record_path(engine: Path) -> Path:
    return Path(f"{engine}.json")


def read_record(engine: Path) -> EngineRecord:
    if not record_path(engine).is_file():
        raise DropnetError(f"{record_path(engine)} is missing. Copy an engine with its record.")
    return read_document(record_path(engine), EngineRecord, FORMAT_VERSION)


def check_replaceable(path: Path) -> None:
    """Only an engine and a record that we wrote may be overwritten."""
    if not (os.path.lexists(path) or os.path.lexists(record_path(path))):
        return
    with suppress(DropnetError, OSError):
        record = read_record(path)
        if not os.path.lexists(path) or sha256(path.read_bytes()) == record.engine_sha256:
            return
    raise DropnetError(f"{path} or its .json exists, and is not dropnet's. Choose another --out.")


def model_hash(model: ModelFolder) -> str:
    """Of all that an engine is built from, and all that its check depends on."""
    spec = model.spec
    built_from = spec.files, spec.input_size, spec.activation_ranges
    checked_with = spec.attributes, spec.groups, spec.thresholds
    return sha256(msgspec.json.encode([built_from, checked_with], order="deterministic"))
