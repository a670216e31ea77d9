"""Writes into the current, empty folder the result files that a user of format 2 had.

`format_2/crops` and `format_2/results` are its output under commit 6ff3b52, in /srv/shop. Never
write them again.

    PYTHONPATH=RELEASE/src python CLONE/tests/system/formats/write_format_2_results.py
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from PIL import Image

ROOT = Path(__file__).parents[3]
MODIFIED = 1_700_000_000


class Killed(Exception):
    pass


def write_model(folder):
    """The fixed model, whose upper colours need colour."""
    spec = shutil.copytree(ROOT / "tests/fixed_model/small", folder) / "spec.json"
    fields = json.loads(spec.read_text())
    colours = [name for name in fields["attributes"] if name.startswith("upper_")]
    spec.write_text(json.dumps(fields | {"format_version": 2, "needs_colour": colours}))


def write_results():
    from dropnet.cli import app
    from dropnet.tagging.parquet import ParquetFile

    def tag(options):
        with suppress(Killed):
            app(f"tag crops -m colours --precision fp32 {options}".split(), standalone_mode=False)

    Path("crops").mkdir()
    red = Image.open(ROOT / "examples/people/street-444.jpg").resize((32, 64))
    red.save("crops/red.png")
    red.convert("L").save("crops/grey.png")
    red.resize((8, 10)).save("crops/tiny.png")
    Path("crops/empty.png").touch()
    for crop in Path("crops").iterdir():
        os.utime(crop, (MODIFIED, MODIFIED))
    for suffix in ("jsonl", "csv", "parquet"):
        tag(f"-o results/tags.{suffix}")
    Path("results/boxes.csv").write_text("source,x1,y1,x2,y2,track_id\nred.png,1,1,31,63,7\n")
    with patch.object(ParquetFile, "finish", side_effect=Killed):
        tag("--boxes results/boxes.csv --embeddings -o results/killed.parquet")


if __name__ == "__main__":
    write_model(Path("colours"))
    write_results()
    shutil.rmtree("colours")
