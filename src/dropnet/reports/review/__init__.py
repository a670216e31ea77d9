"""The review page that `dropnet audit` and `dropnet label` share, and the data that it reads."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.progress import Progress

from dropnet.model.spec import Vocabulary
from dropnet.reports.offline_page import thumbnail

MOST_THUMBNAILS = 20_000  # The page holds them all in one text, which a browser must load.


def page_data(
    fingerprint: str,
    vocabulary: Vocabulary,
    cards: Sequence[Mapping[str, object]],
    crops: Mapping[int, Path] | Mapping[str, Path],
    progress: Progress,
) -> dict[str, object]:
    """Returns what `page.js` reads as `review`.

    A card has a `row` (a key of `crops`), a `column`, a `proposed` label and a `probability`.
    The browser keeps the user's decisions under the fingerprint.
    """
    attributes = vocabulary.attributes
    group_of = {name: group for group in vocabulary.groups.values() for name in group}
    pictures: Iterable[tuple[int | str, Path]] = crops.items()
    return {
        "fingerprint": fingerprint,
        "attributes": attributes,
        "rivals": [
            [attributes.index(other) for other in group_of.get(name, ()) if other != name]
            for name in attributes
        ],
        "cards": cards,
        "crops": {
            row: {"name": path.name, "thumbnail": thumbnail(path)}
            for row, path in progress.track(pictures, len(crops), description="Thumbnails")
        },
    }


def csv_line(cells: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().removesuffix("\r\n")
