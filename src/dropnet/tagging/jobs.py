"""A job turns files into records. The plain one takes each file for a crop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, tee
from typing import Any, NamedTuple, Protocol

from dropnet.files import path_text
from dropnet.pipeline import Pipeline
from dropnet.results import Batch


class Tagged(NamedTuple):
    """The records of some images, or the next records of one video."""

    paths: list[str]
    batches: list[Batch]
    progress: float = 1  # within a video: 1 with its last records alone

    def of_rotated(self, degrees: int | None) -> "Tagged":
        return self._replace(batches=[batch.of_rotated(degrees) for batch in self.batches])


class Job(Protocol):
    """It is given its pipelines, so that each worker process can run it on its own ones."""

    has_boxes: bool
    independent_files: bool  # They are still images and share no state, so workers can divide them.

    @property
    def files(self) -> Iterable[str]: ...

    @property
    def settings(self) -> Mapping[str, Any]:
        """What decides its records, besides the pipelines and the paths."""

    def run(self, pipelines: Sequence[Pipeline], paths: Iterable[str]) -> Iterator[Tagged]:
        """The records of `paths`, which are some of `files`, in order."""


class WholeImages:
    """Takes each file for a crop."""

    has_boxes = False
    independent_files = True

    def __init__(self, files: Iterable[str]) -> None:
        self.files = files
        self.settings: dict[str, Any] = {}

    def run(self, pipelines: Sequence[Pipeline], paths: Iterable[str]) -> Iterator[Tagged]:
        to_tag, to_name = tee(paths)
        for batch in pipelines[0].tag_all((path_text(path), path) for path in to_tag):
            yield Tagged(list(islice(to_name, len(batch))), [batch])
