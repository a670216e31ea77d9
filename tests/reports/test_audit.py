import csv
import shutil

import pytest
from msgspec.structs import replace
from numpy import nan
from rich.progress import Progress
from support import dropnet

from dropnet.errors import DropnetError
from dropnet.model.spec import DataSource, Vocabulary
from dropnet.reports.audit import listing, review
from dropnet.reports.audit.listing import relocate
from dropnet.runs.run_folder import write_run

LABELS = [[1, 0], [0, nan], [1, 1], [0, 0]]
DOUBTS = [[0.6, 0.1], [0.2, nan], [0.0, 0.7], [0.9, 0.5]]


@pytest.fixture
def run(make_run):
    return make_run(["hat", "bag"], LABELS, DOUBTS)[0]


def audit(run, data=(), limit=100):
    return listing.audit(run, run / "audit", data, limit, Progress(disable=True))


def listed(run):
    with (run / "audit/suspects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.slow
def test_the_command_prints_the_noise_and_lists_all_suspects_by_doubt(run, tmp_path):
    done = dropnet("audit", run, "--limit", 2)
    assert done.returncode == 0, done.stderr
    assert [line.split() for line in done.stdout.splitlines() if "." in line] == [
        ["hat", "4", "42.5", "30.0", "55.0", "2"],
        ["bag", "3", "43.3", "70.0", "30.0", "1"],
        ["All", "7", "42.9", "43.3", "42.5", "3"],
    ]
    assert "--limit 3" in done.stderr
    crops = tmp_path / "data/crops"
    assert listed(run) == [
        [str(crops / "3.png"), "p3", "val", "hat", "0", "1", "0.90000", "0.90000"],
        [str(crops / "2.png"), "p2", "train", "bag", "1", "0", "0.70000", "0.30000"],
        [str(crops / "0.png"), "p0", "train", "hat", "1", "0", "0.60000", "0.40000"],
    ]


def test_no_cell_of_the_list_is_a_formula(make_run):
    run, *_ = make_run(["=1+1"], [[1], [1]], [[0.9], [0]], identities=["@x", "y"])
    audit(run)
    assert listed(run)[0][1:4] == ["'@x", "train", "'=1+1"]


def test_a_crop_with_several_suspects_is_embedded_once(make_run):
    run, *_ = make_run(["hat", "bag"], [[1, 1], [1, 1]], [[0.9, 0.8], [0, 0]])
    audit(run)
    assert (run / "audit/review.html").read_text("utf-8").count("data:image/jpeg") == 1


@pytest.mark.parametrize("name", ["suspects.csv", "review.html"])
def test_an_audit_replaces_its_own_files_but_not_a_persons(run, name):
    audit(run, limit=1)
    audit(run)
    assert (run / "audit/review.html").read_text("utf-8").count("data:image/jpeg") == 3
    (run / "audit" / name).write_text("my notes")
    with pytest.raises(DropnetError, match=f"{name} exists.*--out"):
        audit(run)
    assert (run / "audit" / name).read_text() == "my notes"


@pytest.mark.parametrize("place", ["moved", "moved/crops", "moved/labels.csv"])
def test_moved_data_is_refused_until_its_new_place_is_given(run, tmp_path, place):
    (tmp_path / "data/labels.csv").touch()
    (tmp_path / "data").rename(tmp_path / "moved")
    with pytest.raises(DropnetError, match=r"0\.png.*--data"):
        audit(run)
    with pytest.raises(DropnetError, match="holds none of the run's images"):
        audit(run, [run])
    assert not (run / "audit").exists()
    assert audit(run, [tmp_path / place]).missing == []
    assert listed(run)[0][0] == str(tmp_path / "moved/crops/3.png")


def test_another_image_of_the_same_name_is_not_taken_for_a_moved_one(tmp_path):
    for name in ("a.png", "crops/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    lost = [tmp_path / "old/crops/a.png"]
    with pytest.raises(DropnetError, match=r"could be .*Give the images' own folder"):
        relocate(lost, tmp_path)
    assert relocate(lost, tmp_path / "crops") == [tmp_path / "crops/a.png"]


def test_a_new_place_does_not_capture_the_images_of_another_set(tmp_path):
    for name in ("new/0.png", "new/1.png", "stayed/0.png", "stayed/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    old = [tmp_path / name for name in ("stayed/0.png", "stayed/1.png", "gone/0.png", "gone/1.png")]
    assert relocate(old, tmp_path / "new") == [*old[:2], *sorted(tmp_path.glob("new/*"))]
    shutil.rmtree(tmp_path / "stayed")
    with pytest.raises(DropnetError, match=r"stayed.* and .*gone.* could both be"):
        relocate(old, tmp_path / "new")


@pytest.mark.slow
def test_a_missing_image_is_named_and_the_audit_goes_on(run, tmp_path):
    (tmp_path / "data/crops/3.png").unlink()
    done = dropnet("audit", run, "--out", tmp_path / "elsewhere")
    assert done.returncode == 1
    assert "3.png" in done.stderr
    assert (tmp_path / "elsewhere/review.html").read_text("utf-8").count("data:image/jpeg") == 2


def test_a_run_that_cannot_be_audited_says_why(make_run, tmp_path):
    folder, run, _ = make_run(["hat", "bag"], LABELS, DOUBTS)
    shutil.move(folder / "evidence.npz", tmp_path)
    with pytest.raises(DropnetError, match=r"no evidence\.npz"):
        audit(folder)
    write_run(folder, replace(run, outcome=None))
    with pytest.raises(DropnetError, match="is not trained yet"):
        audit(folder)


def test_the_crop_check_has_no_labels_to_audit(make_run):
    folder, run, _ = make_run(["hat", "bag"], LABELS, DOUBTS)
    write_run(folder, replace(run, vocabulary=Vocabulary(("hat", "bag", "is_crop"), {})))
    assert list(audit(folder).by_attribute) == ["hat", "bag"]
    write_run(folder, replace(run, vocabulary=Vocabulary(("hat", "bag", "coat"), {})))
    with pytest.raises(DropnetError, match="is damaged"):
        audit(folder)


def test_the_saved_table_credits_only_the_labels_own_sources(make_run):
    folder, run, _ = make_run(["hat", "bag"], LABELS, DOUBTS)
    own = DataSource("mine.csv", "Me", "")
    provenance = replace(run.provenance, data=(own, *run.provenance.data))
    write_run(folder, replace(run, provenance=provenance, label_sources=(own,)))
    audit(folder)
    page = (folder / "audit/review.html").read_text("utf-8")
    assert "# data,mine.csv,Me," in page
    assert "Research only" not in page


@pytest.mark.parametrize(
    ("limit", "needed"), [("MOST_CROPS", 4), ("MOST_LABELS", 8), ("MOST_THUMBNAILS", 3)]
)
def test_past_a_limit_of_the_page_only_the_list_is_written(run, monkeypatch, limit, needed):
    monkeypatch.setattr(review, limit, needed - 1)
    with pytest.raises(DropnetError, match=f"no page.*at most.* {needed - 1}"):
        audit(run)
    assert len(listed(run)) == 3
    assert not (run / "audit/review.html").exists()
    monkeypatch.setattr(review, limit, needed)
    audit(run)
    assert (run / "audit/review.html").exists()
