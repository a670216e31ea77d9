"""A job turns files into records. The plain one takes each file for a crop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, tee
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from dropnet.arrays import Floats
from dropnet.errors import ImageError
from dropnet.record_crops import crops_of
from dropnet.results import Numbers, Result
from dropnet.runners.batching import batches
from dropnet.tagger import Prepared, Tagger


class Portion(NamedTuple):
    """Records of one file. An image gives one portion, and a video many."""

    path: str
    results: list[Result]
    progress: float = 1  # within the file: 1 in its last portion alone
    embeddings: Sequence[Floats | None] = ()  # one for each record, if the job makes them


class Job(Protocol):
    """A job may have two more attributes, which count as false if it lacks them.

    `has_embeddings` says that its portions hold embeddings. `independent_files` says that its
    files are still images and share no state, so that worker processes can divide them up.
    """

    @property
    def has_boxes(self) -> bool: ...

    @property
    def files(self) -> Iterable[str]: ...

    @property
    def settings(self) -> Mapping[str, Any]:
        """What decides its records, besides the tagger and the paths."""

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        """The records of `paths`, which are some of `files`, in order."""


class WholeImages:
    """Takes each file for a crop. `numbers` comes from the result file's format, for speed."""

    has_boxes = False
    independent_files = True

    def __init__(
        self,
        tagger: Tagger,
        files: Iterable[str],
        *,
        embeddings: bool = False,
        numbers: Numbers | None = None,
    ) -> None:
        self._numbers = numbers
        self._tagger, self.files, self.has_embeddings = tagger, files, embeddings
        self.settings: dict[str, Any] = {"embeddings": True} if embeddings else {}
        if embeddings:
            tagger.score_and_embed([])  # Opens that runner now, once for all workers.

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        tagger, (to_tag, named) = self._tagger, tee(paths)
        if not self.has_embeddings:
            tag = partial(tagger.tag_prepared, numbers=self._numbers)
            results = chain.from_iterable(tagger.map_prepared(tag, to_tag))
            return (Portion(next(named), [result]) for result in results)
        embed = partial(tag_and_embed, tagger, numbers=self._numbers)
        rows = chain.from_iterable(tagger.map_prepared(embed, to_tag))
        return (Portion(next(named), [result], 1, [embedding]) for result, embedding in rows)


class WithEmbeddings:
    """Adds embeddings to a job with boxes, by cutting each record's crop once more."""

    has_boxes = has_embeddings = True

    def __init__(self, job: Job, tagger: Tagger) -> None:
        self._job, self._tagger = job, tagger
        self.files, self.settings = job.files, {**job.settings, "embeddings": True}
        self.independent_files = getattr(job, "independent_files", False)
        tagger.score_and_embed([])

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        """A video's records wait for its end, so that one more pass finds all their frames."""
        results: list[Result] = []
        for path, some, progress, _ in self._job.portions(paths):
            results += some
            if progress < 1:
                yield Portion(path, [], progress)
            else:
                yield Portion(path, results, 1, self._embeddings(path, results))
                results = []

    def _embeddings(self, path: str, results: list[Result]) -> list[Floats | None]:
        embeddings: list[Floats | None] = [None] * len(results)
        tagged = [index for index, result in enumerate(results) if result.vector]
        crops = crops_of([replace(results[index], source=path) for index in tagged])
        prepared = (
            (tagged[at], self._tagger.prepare(path, crop))
            for at, crop in crops
            if not isinstance(crop, ImageError)  # The file has changed, which a repeat will see.
        )
        for batch in batches(prepared):
            indices, items = zip(*batch, strict=True)
            for index, row in zip(indices, self._tagger.score_and_embed(items)[1], strict=True):
                embeddings[index] = row
        return embeddings


def tag_and_embed(
    tagger: Tagger, prepared: Sequence[Prepared], numbers: Numbers | None = None
) -> list[tuple[Result, Floats | None]]:
    """Each record with its embedding, from one pass. A record without a vector has none."""
    scores, features = tagger.score_and_embed(prepared)
    results, rows = tagger.results(prepared, scores, tagger.rule, numbers), iter(features)
    every = [None if item.crop is None else next(rows) for item in prepared]
    return [(r, None if r.withheld else row) for r, row in zip(results, every, strict=True)]
