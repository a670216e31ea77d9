"""The result of a job on a cluster: a folder of Parquet parts, each written whole by one worker.

The job first fixes which images belong to each part. So a part that is written twice holds the
same images both times, and no kill can lose or double a row.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar
from uuid import uuid4

import msgspec
from msgspec import Struct

from dropnet.errors import DropnetError
from dropnet.tagging.fingerprint import Settings, check_same_job
from dropnet.tagging.storage import WORK_FOLDER, Store

_SETTINGS = "_settings.json"
_PLAN = "_plan.json"
_SUCCESS = "_SUCCESS"
# It is no Parquet file, so that other programs too fail on a folder that lacks rows.
_UNFINISHED = "UNFINISHED.parquet"
_UNFINISHED_TEXT = b"Rows are missing here. Wait for dropnet tag, or repeat its command.\n"
# Each part is larger than the one before: a small job spreads, and a large one has few files.
_PART_GROWTH = 64
_LARGEST_PART = 8192

Document = TypeVar("Document")


class Plan(Struct, frozen=True):
    listing: str  # A job that was killed while it listed has left lists under another name.
    parts: int
    images: int


def part_name(number: int) -> str:
    return f"part-{number:07}.parquet"


@dataclass(frozen=True)
class ParquetFolder:
    store: Store

    def check_writable(self) -> None:
        """It must be new, empty, or left by dropnet unfinished or with images to try again."""
        try:
            names = set(self.store.names())
        except NotADirectoryError:
            raise DropnetError(f"{self.store} exists. Choose another output.") from None
        if names and _SETTINGS not in names:
            raise DropnetError(f"{self.store} holds other files. Choose another output.")
        if _is_finished(names) and WORK_FOLDER not in names:
            raise DropnetError(
                f"{self.store} holds a finished job. Choose another output, or delete it."
            )

    def claim(self, settings: Settings, other_form: Settings | None = None) -> Plan | None:
        """Gives the plan of an earlier run with equal settings, if that got so far.

        `other_form` is another way in which the same settings may have been stored.
        """
        self.store.create(_SETTINGS, msgspec.json.encode(settings))
        first = self._read(_SETTINGS, dict[str, Any]) or {}
        if first != other_form:
            check_same_job(str(self.store), first, settings, "delete it")
        self.store.write(_UNFINISHED, _UNFINISHED_TEXT)
        return self._read(_PLAN, Plan)

    def plan(
        self, paths: Iterable[str], on_listed: Callable[[int], None] = lambda images: None
    ) -> Plan:
        """Shares out the paths, with one part's in memory."""
        listing, parts, images = uuid4().hex, 0, 0
        rest = iter(paths)
        while some := list(islice(rest, min(_PART_GROWTH * (parts + 1), _LARGEST_PART))):
            content = zlib.compress(os.fsencode("\0".join(some)), 1)
            self.store.write(_list_name(listing, parts), content)
            parts, images = parts + 1, images + len(some)
            on_listed(images)
        own = Plan(listing, parts, images)
        self.store.create(_PLAN, msgspec.json.encode(own))
        return self._read(_PLAN, Plan) or own  # Of two jobs at once, both follow the first.

    def paths(self, plan: Plan, part: int) -> list[str]:
        if content := self.store.read(_list_name(plan.listing, part)):
            return os.fsdecode(zlib.decompress(content)).split("\0")
        raise DropnetError(
            f"A worker finds no list for {part_name(part)} in {self.store}. "
            "The output must be on S3, or on a disk that every node has at that path."
        )

    def finish(self, plan: Plan, *, has_errors: bool = False) -> None:
        """A job with errors keeps its lists, so that a repeat can try those images again."""
        self._check_parts(plan, set(self.store.names()))
        self.store.write(_SUCCESS, b"")
        if not has_errors:
            self.store.remove(WORK_FOLDER)
        self.store.remove(_UNFINISHED)

    def parts(self) -> Iterator[tuple[str, bytes]]:
        """The name and content of each part of a finished job."""
        names = set(self.store.names())
        if _SETTINGS not in names:
            raise DropnetError(f"{self.store} is no whole folder from dropnet tag --ray.")
        if not (_is_finished(names) and (plan := self._read(_PLAN, Plan))):
            raise DropnetError(
                f"{self.store} is not finished. Wait for dropnet tag, or repeat its command."
            )
        self._check_parts(plan, names)
        for name in map(part_name, range(plan.parts)):
            yield name, self.store.read(name) or b""

    def _check_parts(self, plan: Plan, names: set[str]) -> None:
        if missing := set(map(part_name, range(plan.parts))) - names:
            raise DropnetError(
                f"{self.store} lacks {len(missing):,} of its {plan.parts:,} parts, "
                f"such as {min(missing)}."
            )

    def _read(self, name: str, kind: type[Document]) -> Document | None:
        content = self.store.read(name)
        try:
            return None if content is None else msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DropnetError(
                f"{name} in {self.store} is damaged ({error}). Tag into another output."
            ) from error


def _is_finished(names: set[str]) -> bool:
    return _SUCCESS in names and _UNFINISHED not in names


def _list_name(listing: str, part: int) -> str:
    return f"{WORK_FOLDER}/{listing}/{part}"
