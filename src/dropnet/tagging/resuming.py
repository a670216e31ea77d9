"""Opens a result file for a job: a new one, or the one that a killed run of the same job left."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dropnet.errors import DropnetError, ImageError
from dropnet.files import journal_path, path_text, unfinished_mark
from dropnet.images import decode, is_video
from dropnet.tagging.fingerprint import check_same_job
from dropnet.tagging.journal import Checksum, open_journal
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.migration import stored_layout
from dropnet.tagging.result_file import ResultFile
from dropnet.tagging.text_files import CsvFile, JsonLinesFile


@contextmanager
def open_result_file(
    path: Path, layout: ResultLayout, settings: Mapping[str, Any], *, restart: bool = False
) -> Iterator[ResultFile]:
    """A new file, or the one that a job with equal `settings` left."""
    kind = format_of(path)
    path = path.resolve() if path.is_symlink() else path
    if path.exists() and not journal_path(path).exists():
        raise _not_ours(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(path) as journal:
        file = kind(path, layout, journal)
        if path.exists() and not (journal.settings and file.recover()):
            raise _not_ours(path)
        _keep_as_private(journal_path(path), path)
        journal.index_files()
        deleted = journal.settings and journal.written.length and not path.exists()
        is_new = restart or deleted or not journal.counts()[0]
        if not is_new:
            way_out = "add --restart to replace its results"
            check_same_job(str(path), journal.settings or {}, settings, way_out)
        unfinished_mark(path).touch()  # Whole rows alone would not show that some are missing.
        if is_new:
            journal.start(settings, layout.models, file.header(), _checksum_if_there(path))
        else:
            file.layout = stored_layout(layout, journal.models)
        file.resume()
        if outdated := journal.outdated(_is_readable):
            journal.roll_back(file.rows_without(set(map(path_text, outdated))), outdated)
            file.resume()
        yield file
        file.finish()
        unfinished_mark(path).unlink(missing_ok=True)


def format_of(path: Path) -> type[ResultFile]:
    match path.suffix.lower():
        case ".jsonl":
            return JsonLinesFile
        case ".csv":
            return CsvFile
        case ".parquet":
            from dropnet.tagging.parquet import ParquetFile  # Here, since Arrow is slow.

            return ParquetFile
    raise DropnetError(f"The output {path} must end in .jsonl, .csv or .parquet.")


def _not_ours(path: Path) -> DropnetError:
    return DropnetError(
        f"{path} exists, and {journal_path(path).name} does not show that dropnet left it so. "
        "Move it away, or choose another output."
    )


def _checksum_if_there(path: Path) -> Checksum | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return Checksum.of(file)
    return None


def _keep_as_private(journal: Path, result_file: Path) -> None:
    """The journal holds paths and rows too, so others get no more access to it than to the file."""
    with suppress(FileNotFoundError, PermissionError):
        journal.chmod(journal.stat().st_mode & (result_file.stat().st_mode | 0o700))


def _is_readable(path: str) -> bool:
    if is_video(path):
        return os.access(path, os.R_OK)  # Trying it again costs no more than finding out.
    if Path(path).is_dir():
        return os.access(path, os.R_OK | os.X_OK)
    try:
        decode(path)
    except ImageError:
        return False
    return True
