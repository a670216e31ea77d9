"""Writes a whole folder, or nothing."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.files import PARTIAL_SUFFIX, write_atomically


def check_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or {p.name for p in out.iterdir()} - {PARTIAL_SUFFIX}):
        raise DropnetError(f"{out} exists and is not an empty folder. Choose another --out.")


def write_new_folder(out: Path, files: Mapping[str, bytes]) -> None:
    """An empty folder that is there stays: it may be a volume, or the user's working folder.

    The files then appear in their order, so put the one that makes the folder usable last.
    """
    check_unused(out)
    out = out.resolve()
    partial = out / PARTIAL_SUFFIX if out.exists() else out.with_name(out.name + PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(partial / name, content)
        if partial.parent != out:
            partial.rename(out)
            return
        for entry in dict.fromkeys(Path(name).parts[0] for name in files):
            (partial / entry).rename(out / entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
