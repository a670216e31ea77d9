"""Finds a detector's ONNX file: on disk, on the Hugging Face Hub, or where its makers put it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dropnet.errors import DropnetError, first_line, needs_extra
from dropnet.files import sha256
from dropnet.model.hub import hub_file

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.onnx)(?:/(.+\.onnx))?")
_BY_HAND = "Get the file some other way, and give its path as the detector (--detector)."


class ReleaseFile(NamedTuple):
    """A file at a fixed address."""

    release: str
    name: str
    sha256: str

    def download(self) -> Path:
        with needs_extra("detect"):
            import pooch

        url = f"{self.release}/{self.name}"
        cache = Path(os.environ.get("DROPNET_CACHE") or pooch.os_cache("dropnet"), "detectors")
        try:  # It makes no request once the cache holds a file with this hash.
            return Path(pooch.retrieve(url, f"sha256:{self.sha256}", self.name, cache))
        except (OSError, ValueError) as error:
            raise DropnetError(
                f"{url} cannot be fetched ({first_line(error)}). {_BY_HAND}"
            ) from error


class HubFile(NamedTuple):
    """A file on the Hugging Face Hub. A default one is pinned to a commit and a hash."""

    repository: str
    name: str
    revision: str | None = None
    sha256: str | None = None

    def download(self) -> Path:
        advice = f"There is no folder {self.repository} here either. {_BY_HAND}"
        path = hub_file(self.repository, self.name, self.revision, extra="detect", advice=advice)
        if self.sha256 and sha256(path.read_bytes()) != self.sha256:
            raise DropnetError(
                f"{path} is not the file that dropnet knows. Delete it to download it again. If "
                "you trust it, give its path to --detector."
            )
        return path


# The repositories that may be named without a file.
YUNET = HubFile(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar.onnx",
    "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
)
YOLOX_S = HubFile(
    "opencv/object_detection_yolox",
    "object_detection_yolox_2022nov.onnx",
    sha256="c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063",
)
YOLOX_NANO = ReleaseFile(
    "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0",
    "yolox_nano.onnx",
    "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
)
_FILE_NAMES = {"person": (YOLOX_NANO.name, YOLOX_S.name), "face": (YUNET.name,)}


class NotADetector(DropnetError):
    """The file or the folder holds no detector of the subject."""


def find_file(where: str | None, subject: str) -> Path:
    """Finds a file, a folder's file, OWNER/NAME or OWNER/NAME/FILE.onnx, or else the default."""
    if where is None:
        return (YOLOX_NANO if subject == "person" else YUNET).download()
    if (path := Path(where).expanduser()).exists():
        return _file_in(path, subject) if path.is_dir() else path
    if not (named := _HUB_NAME.fullmatch(where)):
        raise DropnetError(f"There is no file or folder {where}.")
    for known in (YUNET, YOLOX_S):
        if named[1] == known.repository and named[2] in (None, known.name):
            return known.download()
    return HubFile(named[1], named[2] or _FILE_NAMES[subject][-1]).download()


def hash_of(file: Path) -> str:
    """It covers the weights that an exporter put beside the graph, as .onnx.data or .onnx_data."""
    parts = [file, *(file.with_name(f"{file.name}{mark}data") for mark in "._")]
    return sha256(b"".join(part.read_bytes() for part in parts if part.exists()))


def _file_in(folder: Path, subject: str) -> Path:
    every = sorted(folder.glob("[!.]*.onnx"))
    usual = [folder / name for name in _FILE_NAMES[subject] if (folder / name).exists()]
    # One that has the usual name for another subject is not meant.
    own = [file for file in every if not any(file.name in names for names in _FILE_NAMES.values())]
    files = usual[:1] or own or every
    if len(files) != 1:
        raise NotADetector(f"{folder} holds {len(files)} .onnx files. Give --detector one file.")
    return files[0]
