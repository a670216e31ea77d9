import numpy as np
import pytest
from support import as_batches

from dropnet.results import Crossing, Track
from dropnet.search.reading import read_blocks
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.resuming import open_result_file

CROSSINGS = [Crossing('=door, "é"', 0.5, "left"), Crossing("gate", 1.25, "up")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_crossings_are_read_as_they_were_written(record, tmp_path, name):
    tracks = [Track(1, 0, 2, 9, crossings=CROSSINGS), Track(2, 0, 2, 9), None]
    results = [record("a.mp4", track=track) for track in tracks]
    layout = ResultLayout(tuple(results[0].scores), has_boxes=True, has_crossings=True)
    with open_result_file(tmp_path / name, layout, {"job": 1}) as file:
        file.add(file.encode(as_batches(results, layout.attributes)))
    block = next(read_blocks(tmp_path / name, ()))
    assert [result.track for result in block.records(np.arange(3))] == tracks


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_job_without_lines_has_no_column_for_them(record, write_results, name):
    path = write_results(name, [record("a.mp4", track=Track(1, 0, 2, 9))])
    assert b"frames" in path.read_bytes()
    assert b"crossings" not in path.read_bytes()
