"""Reads a result file in blocks, so that memory does not grow with its length."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.files import journal_path
from dropnet.search import read_csv, read_json
from dropnet.search.block import Block
from dropnet.tagging.storage import is_url

_RECORDS_TO_LOOK_AT = 256  # Several, since a file may mix the records of two models.


def read_blocks(path: Path, names: Sequence[str], *, embeddings: bool = False) -> Iterator[Block]:
    """`names` are the attributes whose tags and scores are needed."""
    check_is_there(path)
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return read_csv.read(path, names)
        case ".parquet":
            from dropnet.search import read_parquet  # Here, since Arrow is slow to import.

            return read_parquet.read(path, names, embeddings=embeddings)
    return read_json.read(path, names)  # What `dropnet tag` printed may be saved under any name.


def has_attribute(path: Path, name: str) -> bool:
    """Whether the file's first scored records have it. A pipe cannot be read twice to tell."""
    if not path.is_fifo():
        for block in read_blocks(path, ()):
            if len(rows := block.scored.nonzero()[0][:_RECORDS_TO_LOOK_AT]):
                return any(name in (record.scores or ()) for record in block.records(rows))
    return False


def check_is_there(path: Path) -> None:
    is_parquet = path.suffix.lower() == ".parquet"
    if is_url(str(path)):
        if not is_parquet:
            raise DropnetError("On S3, find reads only a NAME.parquet from dropnet tag --ray.")
    elif not path.exists() and journal_path(path).exists():
        raise DropnetError(
            f"There is no {path}, only its progress file. Parquet appears when the job ends: "
            "wait for dropnet tag, or repeat its command."
        )
    elif not path.exists() or (path.is_dir() and not is_parquet):
        raise DropnetError(
            f"There is no file {path}. Give a result file of dropnet tag -o, then the attributes."
        )
