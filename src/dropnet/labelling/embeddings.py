"""Embeds crops and texts through a cache on disk, so that a stopped or repeated job resumes."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Floats, Pixels
from dropnet.errors import DropnetError, ImageError, needs_extra, unknown_name
from dropnet.files import path_text, sha256
from dropnet.images import MAX_FILE_BYTES, decode, resize
from dropnet.labelling.prompts import BANDS
from dropnet.model.hub import hub_file
from dropnet.model.tower import REPOSITORY, REVISION, TOWER_FILE
from dropnet.runners.batching import batches, default_threads, map_in_order

if TYPE_CHECKING:
    from dropnet.labelling.siglip import Siglip

FILES = ("open_clip_config.json", TOWER_FILE, "tokenizer.json")
_DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class EmbeddedCrops:
    paths: list[Path]
    hashes: list[str]  # of the files' content
    embeddings: Floats  # float16 [N, parts, D]
    aspect_ratios: Floats  # [N], height over width
    failed: dict[Path, str]  # the images that are left out, and why


class Encoder:
    """SigLIP 2 behind its cache. The network is loaded only when the cache lacks something."""

    def __init__(
        self, cache: Path, progress: Progress, folder: Path | None = None, device: str = "auto"
    ) -> None:
        if device not in _DEVICES:
            raise unknown_name("device", device, _DEVICES)
        self._cache, self._progress, self._folder, self._device = cache, progress, folder, device
        self.name = f"SigLIP 2 ({REPOSITORY}, Apache-2.0)"
        version: object = REVISION
        if folder:
            if lacking := [name for name in FILES if not (folder / name).is_file()]:
                raise DropnetError(f"{folder} lacks {lacking[0]}. Copy it from {REPOSITORY}.")
            self.name = f"SigLIP 2 (the files in {path_text(folder.resolve().name)})"
            stats = [(folder / name).stat() for name in FILES]
            version = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        self._version = sha256(repr((version, BANDS)).encode())[:16]

    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Returns [N, D]."""
        keys = {text: f"text {sha256(ascii(text).encode())}" for text in texts}
        with self._open_cache() as cache:
            new = [text for text, key in keys.items() if key not in cache]
            for batch in batches(
                self._progress.track(new, description="Descriptions") if new else ()
            ):
                for text, embedding in zip(batch, self._network.embed_texts(batch), strict=True):
                    cache.put(keys[text], embedding)
                cache.commit()
            return np.array([cache[keys[text]][0] for text in texts], np.float32)

    def embed_crops(self, paths: Sequence[Path]) -> EmbeddedCrops:
        hashes = {p: content_hash(p) for p in self._progress.track(paths, description="Reading")}
        with self._open_cache() as cache:
            failed = self._add_crops(
                {p: key for p, key in hashes.items() if key not in cache}, cache
            )
            kept = [path for path in paths if path not in failed]
            if not kept:
                raise DropnetError(f"No image can be read. {paths[0]}: {failed[paths[0]]}")
            width = len(cache[hashes[kept[0]]][0])
            embeddings, ratios = np.empty((len(kept), width), np.float16), np.empty(len(kept))
            for row, path in enumerate(kept):
                embeddings[row], ratios[row] = cache[hashes[path]]
        by_part = embeddings.reshape(len(kept), len(BANDS), -1)
        return EmbeddedCrops(kept, [hashes[path] for path in kept], by_part, ratios, failed)

    def _add_crops(self, hashes: dict[Path, str], cache: "Cache") -> dict[Path, str]:
        """Embeds these images into the cache, and returns why each unreadable one failed."""
        failed: dict[Path, str] = {}

        def readable() -> Iterator[tuple[str, Pixels, float]]:
            paths = self._progress.track(hashes, description="Embedding")
            decoded = map_in_order(_decode, hashes, default_threads())
            for path, pixels in zip(paths, decoded, strict=True):
                if isinstance(pixels, ImageError):
                    failed[path] = pixels.message
                else:
                    height, width, _ = pixels.shape
                    yield hashes[path], resize(pixels, self._network.size), height / width

        for number, batch in enumerate(batches(readable())):
            if number == 0:
                processor = "GPU" if self._network.device == "cuda" else "CPU"
                self._progress.console.print(
                    f"New images to embed on the {processor}: {len(hashes):,}. If this is "
                    "stopped, the same command resumes it."
                )
            keys, crops, ratios = zip(*batch, strict=True)
            for row in zip(keys, self._network.embed_crops(np.stack(crops)), ratios, strict=True):
                cache.put(*row)
            cache.commit()
        return failed

    @cached_property
    def _network(self) -> "Siglip":
        with needs_extra("label"):
            from dropnet.labelling.siglip import Siglip

        config, weights, tokenizer = (
            self._folder / name if self._folder else _download(name) for name in FILES
        )
        return Siglip(config, weights, tokenizer, self._device)

    @contextmanager
    def _open_cache(self) -> Iterator["Cache"]:
        try:
            with closing(sqlite3.connect(self._cache)) as database:
                yield Cache(database, self._version)
        except sqlite3.Error as error:
            raise DropnetError(
                f"{self._cache} cannot be used ({error}). If its disk is full, make room. If it is "
                "damaged, delete it. Then repeat the command."
            ) from error


class Cache:
    """Embeddings in float16, by the encoder's version and a key. A crop's has its aspect ratio."""

    def __init__(self, database: sqlite3.Connection, version: str) -> None:
        self._database, self._version = database, version
        database.execute(
            "CREATE TABLE IF NOT EXISTS embeddings (key TEXT PRIMARY KEY, ratio REAL, data BLOB)"
        )

    def __contains__(self, key: str) -> bool:
        return self._select("1", key) is not None

    def __getitem__(self, key: str) -> tuple[Floats, float]:
        data, ratio = self._select("data, ratio", key)
        return np.frombuffer(data, "<f2"), ratio

    def put(self, key: str, embedding: Floats, aspect_ratio: float = 0) -> None:
        row = f"{self._version} {key}", aspect_ratio, embedding.astype("<f2").tobytes()
        self._database.execute("REPLACE INTO embeddings VALUES (?, ?, ?)", row)

    def commit(self) -> None:
        self._database.commit()

    def _select(self, columns: str, key: str) -> Any:
        query = f"SELECT {columns} FROM embeddings WHERE key = ?"
        return self._database.execute(query, [f"{self._version} {key}"]).fetchone()


def content_hash(path: Path) -> str:
    """Identifies an image wherever it is. A file that cannot be one is known by its path."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return sha256(path.read_bytes())
    return path_text(path)


def _download(name: str) -> Path:
    advice = f"Without a network, copy {', '.join(FILES)} into a folder, and give it to --encoder."
    return hub_file(REPOSITORY, name, REVISION, extra="label", advice=advice)


def _decode(path: Path) -> Pixels | ImageError:
    try:
        return decode(path)
    except ImageError as error:
        return error
