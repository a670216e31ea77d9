"""Builds the review page of `dropnet label`: questions first, and then samples of its labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import zip_longest
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Indices, Labels, Scores
from dropnet.data import LabelledCrops
from dropnet.errors import DropnetError
from dropnet.files import sha256
from dropnet.labelling.corrections import PAGE_COLUMNS, Answer
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.reports.offline_page import render_page
from dropnet.reports.review import MOST_THUMBNAILS, page_data

_SAMPLE = 12  # of each attribute's positives, and of its negatives
_MOST_CORRECTED = 2000  # further thumbnails, so that the latest answers can be revised


@dataclass(frozen=True)
class Sheet:
    """The labelled crops, and what their labels came from."""

    crops: LabelledCrops
    hashes: list[str]  # of each crop's content
    scores: Scores
    corrections: Labels
    answers: dict[str, dict[str, Answer]]  # by hash, then attribute


def check_size(attributes: int, questions: int) -> None:
    room = MOST_THUMBNAILS - _MOST_CORRECTED
    if (cards := attributes * (questions + 2 * _SAMPLE)) > room:
        raise DropnetError(
            f"The review page would have {cards:,} cards, and it holds at most {room:,}. "
            "Lower --questions, or label fewer attributes at a time."
        )


def review_page(
    table: Path, memory_id: str, sheet: Sheet, questions: Sequence[Indices], progress: Progress
) -> bytes:
    """Renders the page. `questions` holds each attribute's rows, the most informative first."""
    crops, hashes = sheet.crops, sheet.hashes
    cells: dict[tuple[str, int], str | None] = {  # each card's kind, by image and column
        (hashes[row], column): "question"
        for rank in zip_longest(*(rows.tolist() for rows in questions))
        for column, row in enumerate(rank)
        if row is not None
    }
    # The samples are random, so that they show how often the labels are right.
    shuffled = np.random.default_rng(0).permutation(len(crops))
    summary = []
    for column, labels in enumerate(crops.labels.T):
        by_model = shuffled[np.isnan(sheet.corrections[shuffled, column])]
        yes, no = (by_model[labels[by_model] == value][:_SAMPLE].tolist() for value in (1, 0))
        for kind, rows in (("positive", yes), ("negative", no)):
            for row in rows:
                cells.setdefault((hashes[row], column), kind)
        counts = [int((labels == 1).sum()), int((labels == 0).sum()), int(np.isnan(labels).sum())]
        summary.append({"counts": counts, "positives": [hashes[row] for row in yes]})
    row_of, attributes = {key: row for row, key in enumerate(hashes)}, crops.vocabulary.attributes
    answered = [(key, own) for key, own in sheet.answers.items() if key in row_of]
    for key, own in nlargest(_MOST_CORRECTED, answered, lambda pair: _last_time(pair[1])):
        for column, name in enumerate(attributes):
            if name in own:
                cells.setdefault((key, column), None)
    cards = [
        {
            "row": key,  # so that an answer outlasts a change of the set, and a move
            "column": column,
            "proposed": 1,
            "probability": round(float(sheet.scores[row_of[key], column]), 2),
            "kind": kind,
            "label": None if np.isnan(label := crops.labels[row_of[key], column]) else int(label),
            "answer": sheet.answers.get(key, {}).get(attributes[column]),
        }
        for (key, column), kind in cells.items()
    ]
    pictured = {key: crops.paths[row_of[key]] for key, _ in cells}
    for key, own in answered:
        if CROP_ATTRIBUTE in own and len(pictured) < MOST_THUMBNAILS:
            pictured[key] = crops.paths[row_of[key]]
            answer = own[CROP_ATTRIBUTE]
            cards.append({"row": key, "column": len(attributes), "proposed": 1, "answer": answer})
    fingerprint = sha256(os.fsencode(table.resolve()) + memory_id.encode())[:16]
    review = page_data(
        fingerprint, crops.vocabulary.with_crop_attribute(), cards, pictured, progress
    )
    return render_page(
        "labelling/review.html",
        name=table.name,
        review=review | {"columns": PAGE_COLUMNS, "summary": summary},
        crops=len(crops),
        labelled_by=crops.sources[0].labelled_by,
    )


def _last_time(answers: dict[str, Answer]) -> int:
    return max(answer.time for answer in answers.values())
