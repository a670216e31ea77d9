"""What a search asks for, and how it is read from the command line."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropnet.arrays import Decisions, Embeddings, Floats, Scores
from dropnet.errors import DropnetError
from dropnet.model_folder import ModelFolder
from dropnet.search.block import Block
from dropnet.search.reading import check_is_there

_WORD = re.compile(r"\||[^\s|]+")
_TIME = re.compile(r"(\d{1,6}:){0,2}\d{1,11}(\.\d*)?", re.ASCII)
UNIX_TIMES = 1e8  # Live input has Unix times. No video is this long.
_TIME_ADVICE = (
    "For a video file, write 90, 1:30 or 0:01:30. For live input, write 2026-05-31T14:30."
)


class Condition(NamedTuple):
    """A match has at least one of these attributes or, if they are not wanted, none of them."""

    names: tuple[str, ...]
    wanted: bool = True

    def __str__(self) -> str:
        return ("" if self.wanted else "not ") + " or ".join(self.names)

    def evaluate(self, block: Block) -> tuple[Decisions, Scores]:
        """Which records meet it, and its probability if the attributes were independent.

        The probability is NaN for a record that can tell none of the attributes, which then
        meets neither the condition nor its opposite.
        """
        has_one = np.zeros(len(block.scored), bool)
        one = np.full(len(block.scored), np.nan)
        for name in self.names:
            scores = block.scores[name]
            has_one |= block.tagged[name]
            one = np.where(np.isnan(one), scores, one + (1 - one) * np.nan_to_num(scores))
        meets = block.scored & ~np.isnan(one) & (has_one == self.wanted)
        return meets, one if self.wanted else 1 - one


class Example(NamedTuple):
    """An image whose look-alikes are wanted."""

    path: Path
    embedding: Embeddings  # [D]

    @classmethod
    def of(cls, image: Path, results: Path, model: str | None = None) -> "Example":
        """Embeds the image with the model that wrote the results, which `model` may locate."""
        from dropnet.search.read_parquet import embedding_models
        from dropnet.tagger import Tagger

        check_is_there(results)
        models = embedding_models(results) if results.suffix.lower() == ".parquet" else []
        if len(models) != 1:
            raise DropnetError(
                f"{results} holds no embeddings of a named model, which --like needs. Make them: "
                "dropnet tag CROPS -m MODEL --embeddings -o NAME.parquet"
            )
        (own,) = models
        advice = "Give that model's folder with -m, or tag the images again."
        try:
            folder = ModelFolder.open(model or own.path)
        except DropnetError as error:
            raise DropnetError(f"{results} is from {own.name}. {error} {advice}") from error
        if own.hash != folder.model_hash:
            raise DropnetError(
                f"{results} is from {own.name} ({own.hash[:12]}), and {model or own.path} is "
                f"another model ({folder.model_hash[:12]}). Their embeddings differ. {advice}"
            )
        tagger = Tagger(folder.path, device="cpu", threads=1)
        (result,) = tagger.tag([image])
        if reason := result.error or result.withheld:
            is_scene = reason.code == "not_a_crop"
            cause = "It does not look like a crop. Cut one out." if is_scene else reason.message
            raise DropnetError(f"--like {image}: {cause}")
        return cls(image, tagger.embed([image])[0])


@dataclass(frozen=True)
class Query:
    conditions: tuple[Condition, ...] = ()
    min_score: float | None = None
    after: float | None = None  # seconds from the start of a video, or Unix time
    before: float | None = None
    example: Example | None = None  # With it, a match's score is its cosine similarity.

    def __post_init__(self) -> None:
        if self.after is not None and self.before is not None and self.after > self.before:
            raise DropnetError("--after is later than --before, so nothing can match.")
        if self.min_score is not None and not self.is_ranked:
            raise DropnetError("--min-score needs an attribute or --like, which give the score.")

    @property
    def asked(self) -> dict[str, bool]:
        """Each attribute in a condition, and whether it is wanted."""
        return {name: wanted for names, wanted in self.conditions for name in names}

    @property
    def has_times(self) -> bool:
        return self.after is not None or self.before is not None

    @property
    def is_ranked(self) -> bool:
        return bool(self.conditions or self.example)

    def overlaps(self, starts: Floats, ends: Floats) -> Decisions:
        """Which of these spans of time reach into the query's."""
        is_live = ends[~np.isnan(ends)] >= UNIX_TIMES
        for bound in (self.after, self.before):
            if bound is not None and (is_live != (bound >= UNIX_TIMES)).any():
                raise DropnetError(f"The file's times are of another kind. {_TIME_ADVICE}")
        latest = np.inf if self.before is None else self.before
        return (ends >= (self.after or 0)) & (starts <= latest)

    def __str__(self) -> str:
        parts = [f"like {self.example.path.name}"] if self.example else []
        several = len(self.conditions) > 1
        parts += [f"({c})" if several and len(c.names) > 1 else str(c) for c in self.conditions]
        times = {"after": self.after, "before": self.before}
        parts += [f"{word} {clock(at)}" for word, at in times.items() if at is not None]
        if self.min_score is not None:
            parts.append(f"score {self.min_score:g} or more")
        return ", ".join(parts)


def parse_conditions(
    wanted: Iterable[str],
    unwanted: Iterable[str] = (),
    is_attribute: Callable[[str], bool] = lambda text: False,
) -> tuple[Condition, ...]:
    """Reads names, of which `or` joins two neighbours: `upper_red or upper_blue backpack`.

    An argument is split into words, unless all of it names an attribute, as `hi vis` may.
    """
    conditions = [Condition(names) for names in _alternatives(wanted, is_attribute)]
    for names in _alternatives(unwanted, is_attribute):
        if both := [n for n in names if any(c.wanted and n in c.names for c in conditions)]:
            raise DropnetError(f"{both[0]} is asked for, and also stands after --not. Keep one.")
        conditions += [Condition((name,), wanted=False) for name in names]
    return tuple(dict.fromkeys(conditions))


def _alternatives(
    arguments: Iterable[str], is_attribute: Callable[[str], bool]
) -> list[tuple[str, ...]]:
    pieces: list[list[str]] = [[]]  # the names between one `or` and the next
    for argument in arguments:
        words = _WORD.findall(argument)
        for word in [argument] if words != [argument] and is_attribute(argument) else words:
            if word.lower() in ("or", "|"):
                pieces.append([])
            else:
                pieces[-1].append(word)
    if len(pieces) > 1 and not all(pieces):
        raise DropnetError("Put `or` between two attributes, as in: upper_red or upper_blue")
    groups: list[list[str]] = []
    for names in pieces:
        if groups:
            groups[-1].append(names.pop(0))
        groups += [[name] for name in names]
    return [tuple(dict.fromkeys(group)) for group in groups]


def parse_time(text: str | None) -> float | None:
    """Reads seconds, `MM:SS` or `H:MM:SS`, or a date and time in ISO 8601 as Unix time."""
    if text is None:
        return None
    if _TIME.fullmatch(text.strip()):
        return float(sum(float(part) * 60**n for n, part in enumerate(text.split(":")[::-1])))
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise DropnetError(f"{text!r} is no time. {_TIME_ADVICE}") from None


def clock(seconds: float) -> str:
    """Writes a time in a video as `M:SS.S` or `H:MM:SS.S`, and a Unix time as a local one."""
    if seconds >= UNIX_TIMES:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:{minutes:02}" if hours else str(minutes)) + f":{tenths / 10:04.1f}"
