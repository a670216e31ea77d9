"""The page that shows the matches."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from msgspec import Struct, to_builtins
from msgspec.structs import replace
from PIL import ExifTags, Image
from rich.progress import Progress

from dropnet.arrays import Floats, Indices, Pixels
from dropnet.errors import DropnetError, ImageError
from dropnet.files import path_text, sha256, write_atomically
from dropnet.record_crops import crops_of
from dropnet.reports.offline_page import is_generated, render_page, thumbnail, thumbnail_of
from dropnet.results import Result
from dropnet.search.block import Block
from dropnet.search.query import Query, clock
from dropnet.search.ranking import Ranking
from dropnet.search.sources import path_of
from dropnet.tagging.storage import is_url

# The page stays small by drawing later matches from their files, where a browser can read those.
_THUMBNAILS = 5000
_PREVIEWS = 10_000  # of whole frames, which the matches in a frame share
_FULL_PREVIEWS = 1000  # Later ones have half the side.
_PREVIEW_SIDE = 480
_ORIENTATION = ExifTags.Base.Orientation
_BROWSER_FORMATS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".ogv"),
)


class Match(NamedTuple):
    """A record in a fraction of its memory, since a gallery may hold 100,000."""

    result: Result  # without its scores and vector
    attributes: tuple[str, ...]
    scores: Floats  # [A]


class _Card(Struct, omit_defaults=True):
    """What gallery.js knows of a match."""

    score: float
    path: str
    link: str | None  # the URL of its file, from the page
    place: str
    box: list[int] | None
    time: float | None
    tags: list[int]  # indices into the page's attributes
    scores: list[int | None]  # in thousandths, for each of the page's attributes that it knows
    unknown: list[int] = []  # indices too
    thumbnail: str | None = None
    opens: bool = True  # whether a browser may show the file itself
    preview: int | None = None  # the number of its whole frame's copy, in case it does not
    size: tuple[int, int] | None = None  # that frame's width and height
    error: str | None = None


def matches_in(block: Block, rows: Indices) -> Iterator[Match]:
    """Each match's tags gain the attributes that were asked for, even those that `tags` omits."""
    attributes: tuple[str, ...] = ()
    for row, result in zip(rows, block.records(rows), strict=True):
        if attributes != tuple(result.scores):
            attributes = tuple(map(sys.intern, result.scores))
        positives = {*result.tags, *(name for name, yes in block.tagged.items() if yes[row])}
        tags = [name for name in attributes if name in positives]
        scores = np.fromiter(result.scores.values(), float).clip(0, 1).astype(np.float32)
        unknown = result.unknown and list(map(sys.intern, result.unknown))
        small = replace(result, tags=tags, vector=None, scores=None, unknown=unknown)
        yield Match(small, attributes, scores)


def place_of(result: Result) -> str:
    """Where in its source the record is. Empty for a whole image."""
    if track := result.track:
        parts = {"track": f"{track.id}, {clock(track.start)} to {clock(track.end)}"}
    else:
        time = None if result.time is None else clock(result.time)
        fields = {"frame": result.frame, "at": time, "id": result.box_id, "box": result.box}
        parts = {name: str(value) for name, value in fields.items() if value}
    if result.person is not None:
        parts["person"] = str(result.person)
    return ", ".join(f"{name} {value}" for name, value in parts.items())


def check_replaceable(page: Path) -> None:
    """Only a gallery that nobody has changed may be replaced."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise DropnetError(f"The gallery {page} must end in .html. For a list, use > or --json.")
    if page.exists():
        content = page.read_bytes() if page.is_file() and is_generated(page) else b""
        if content != _sealed(content.rpartition(b"<!--")[0]):
            raise DropnetError(
                f"{page} exists, and is not a gallery as dropnet wrote it. "
                "Move it away, or choose another output."
            )


def write_gallery(
    page: Path, name: str, query: Query, found: Ranking[Match], start: str, progress: Progress
) -> list[str]:
    """Writes the page. Returns the path and the reason for each match that has no picture."""
    results = [replace(m.result, source=path_of(m.result.source, start)) for m in found.best]
    attributes, folder = _attributes_in_use(found.best, query), page.resolve().parent
    columns = {name: column for column, name in enumerate(attributes)}
    cards = [
        _card(match, score, result.source, columns, folder)
        for match, score, result in zip(found.best, found.scores.tolist(), results, strict=True)
    ]
    previews = _add_pictures(cards, results, progress)
    content = render_page(
        "search/gallery.html",
        name=name,
        query=query,
        found=found,
        example=query.example and thumbnail(query.example.path),
        attributes=attributes,
        unreliable=[name for name in attributes if name in (found.unreliable or ())],
        previews=previews,
        real_folder=quote(os.fsencode(os.path.relpath(folder, page.parent))) + "/",
        cards=to_builtins(cards),
    )
    check_replaceable(page)  # Again, since thumbnails take a while.
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page.resolve(), _sealed(content))
    return [f"{r.source}: {c.error}" for r, c in zip(results, cards, strict=True) if c.error]


def _attributes_in_use(matches: Sequence[Match], query: Query) -> list[str]:
    """The query's attributes, and then the matches' tags in the model's order."""
    tags = {name for match in matches for name in match.result.tags}
    orders = dict.fromkeys(match.attributes for match in matches)
    return list(dict.fromkeys([*query.asked, *(n for o in orders for n in o if n in tags)]))


def _card(match: Match, score: float, source: str, columns: dict[str, int], folder: Path) -> _Card:
    """Paths count from the page's folder, and so tell nothing of the folders above both."""
    path, link = source, None
    if not is_url(source):
        # The folder's links are followed, since a browser takes ".." literally.
        file = Path(os.path.realpath(Path(source).parent), Path(source).name)
        path = os.path.relpath(file, folder)
        link = quote(os.fsencode(path))
    result, thousandths = match.result, np.rint(1000 * match.scores).astype(int).tolist()
    unknown = result.unknown or ()
    scores = {n: s for n, s in zip(match.attributes, thousandths, strict=True) if n not in unknown}
    return _Card(
        round(score, 5),
        path_text(path),
        link,
        place_of(result),
        result.box,
        result.time,
        [columns[name] for name in result.tags],
        list(map(scores.get, columns)),
        [columns[name] for name in unknown if name in columns],
    )


def _add_pictures(cards: list[_Card], results: list[Result], progress: Progress) -> list[str]:
    """Gives the cards their thumbnails, and returns the previews that they refer to."""
    wanted: list[tuple[_Card, Result]] = []
    frames: dict[tuple[str, int | None], tuple[Result, list[_Card]]] = {}
    shows_as_it_is = cache(_browser_shows)
    for index, (card, result) in enumerate(zip(cards, results, strict=True)):
        if not card.link:
            card.error = "Only local files have pictures here."
            continue
        card.opens = not result.rotate and shows_as_it_is(result.source)
        needs_copy = not card.opens or result.time is not None  # A video's codec may be lacking.
        if index < _THUMBNAILS or needs_copy:
            wanted.append((card, result))
        frame = result.source, result.frame
        if needs_copy and (frame in frames or len(frames) < _PREVIEWS):
            frames.setdefault(frame, (replace(result, box=None), []))[1].append(card)
    wholes, previews = list(frames.values()), [""] * len(frames)
    to_cut = [*(result for _, result in wanted), *(whole for whole, _ in wholes)]
    for index, picture in progress.track(crops_of(to_cut), len(to_cut), description="Thumbnails"):
        number = index - len(wanted)
        if isinstance(picture, ImageError):
            if number < 0:
                wanted[index][0].error = str(picture)
        elif number < 0:
            wanted[index][0].thumbnail = thumbnail_of(picture)
        else:
            side = _PREVIEW_SIDE if number < _FULL_PREVIEWS else _PREVIEW_SIDE // 2
            previews[number] = thumbnail_of(picture, side, 60)
            for card in wholes[number][1]:
                card.preview, card.size = number, _size(picture)
    return previews


def _browser_shows(source: str) -> bool:
    """Whether a browser may show the file, and the same way up as we do."""
    if not source.lower().endswith(_BROWSER_FORMATS):
        return False
    # Of these formats, whatever the file's name is, browsers agree only on a JPEG's EXIF.
    with suppress(Exception), Image.open(source, formats=("JPEG", "WEBP", "PNG")) as image:
        ours = Image.Image.getexif(image)  # It reads XMP too. PNG's own method would decode.
        theirs = Image.Exif()
        theirs.load(b"" if image.format in ("WEBP", "PNG") else image.info.get("exif", b""))
        return bool(ours.get(_ORIENTATION, 1) == theirs.get(_ORIENTATION, 1))
    return True


def _size(picture: Pixels) -> tuple[int, int]:
    return picture.shape[1], picture.shape[0]


def _sealed(content: bytes) -> bytes:
    return content + f"<!-- gallery {sha256(content)} -->\n".encode()
