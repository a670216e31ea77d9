from pathlib import Path

import pytest

from dropnet import DropnetError
from dropnet.images.walk import ImageWalk


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = ["b.JPG", "a.heic", "sub/c.png"]
    for name in [*images, "Thumbs.db", "._a.jpg", "labels.csv", "raw", ".trash/d.jpg"]:
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).touch()


def walk(*paths):
    return list(ImageWalk([Path(path) for path in paths]))


def test_other_files_are_counted_and_skipped():
    images = ImageWalk([Path("in")])
    assert list(images) == ["in/a.heic", "in/b.JPG", "in/sub/c.png"]
    assert images.skipped == 5


@pytest.mark.parametrize(
    "folder", ["@eaDir/b.JPG", "#recycle", "@Recycle", "$RECYCLE.BIN", "__MACOSX"]
)
def test_thumbnails_and_deleted_files_of_other_systems_are_skipped_unless_named(folder):
    Path("in", folder).mkdir(parents=True)
    Path("in", folder, "SYNOPHOTO_THUMB_M.jpg").touch()
    assert walk("in") == ["in/a.heic", "in/b.JPG", "in/sub/c.png"]
    assert walk(f"in/{folder}") == [f"in/{folder}/SYNOPHOTO_THUMB_M.jpg"]


@pytest.mark.parametrize("name", [".trashed-1717171717-a.jpg", ".pending-1717171717-a.jpg"])
def test_androids_deleted_and_unfinished_files_are_skipped(name):
    Path("in", name).touch()
    assert walk("in") == ["in/a.heic", "in/b.JPG", "in/sub/c.png"]


def test_a_named_file_is_always_tried():
    assert walk("in", "in/raw")[-1] == "in/raw"


@pytest.mark.parametrize(
    "paths", [["in", "in/sub", "in/b.JPG"], ["in/b.JPG", "in/sub", "in", "in"]]
)
def test_overlapping_paths_and_link_loops_give_each_image_once(paths):
    Path("in/sub/loop").symlink_to("..")
    assert sorted(Path(path).name for path in walk(*paths)) == ["a.heic", "b.JPG", "c.png"]


def test_a_folder_keeps_its_own_name_when_a_link_also_leads_there():
    Path("in/latest").symlink_to("sub")
    assert walk("in")[-1] == "in/sub/c.png"


def test_a_missing_path_is_refused():
    with pytest.raises(DropnetError, match="no file or folder typo"):
        walk("in", "typo")


def test_a_folder_comes_in_order_of_names():
    names = [f"{number * 37 % 100}{odd}.jpg" for number in range(20) for odd in ("", "\n", " é")]
    Path("many").mkdir()
    for name in names:
        Path("many", name).touch()
    assert walk("many") == [f"many/{name}" for name in sorted(names)]
