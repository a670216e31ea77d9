from pathlib import Path

import pytest

from dropnet.formats.image_search import AmbiguousName, find_images, likeliest_folder, match_images


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def on_disk(names, images):
    touch(*images)
    return [path and str(path) for path in find_images(names, Path())]


def in_list(names, images):
    return match_images(names, images, [Path()])


both_ways = pytest.mark.parametrize("search", [on_disk, in_list])


@both_ways
@pytest.mark.parametrize(
    "name",
    [
        "crops/a b.jpg",
        ".\\Crops\\A B.JPG",
        "D:\\work\\crops\\a b.jpg",
        "/home/someone/crops/a b.jpg",
        "..\\..\\media\\crops\\a b.jpg",
        "s3://bucket/crops/a b.jpg",
        "https://host.example/crops/a%20b.jpg?signature=1/2",
        "/data/local-files/?d=crops%5Ca%20b.jpg",
        "/data/upload/crops/8f3a1c2b-a b.jpg",
    ],
)
def test_a_name_from_elsewhere_is_found_by_its_end(search, name):
    assert search([name], ["crops/a b.jpg", "other/a b.jpg"]) == ["crops/a b.jpg"]


@both_ways
@pytest.mark.parametrize("root", ["", "C:/work/"])
def test_a_missing_image_does_not_take_the_place_of_a_namesake(search, root):
    names = [f"{root}in/a.jpg", f"{root}in/b.jpg", f"{root}in/20240101-a.jpg"]
    assert search(names, ["in/a.jpg", "b.jpg"]) == ["in/a.jpg", None, None]


@both_ways
def test_two_names_may_not_end_at_one_image(search):
    with pytest.raises(AmbiguousName, match="could both be") as refusal:
        search(["/north/1.jpg", "/south/1.jpg"], ["1.jpg"])
    assert refusal.value.index == 1


def test_a_name_that_ends_two_paths_is_refused():
    with pytest.raises(AmbiguousName, match=r"could be a/1\.jpg or b/1\.jpg"):
        in_list(["1.jpg"], ["a/1.jpg", "b/1.jpg"])


def test_a_file_that_is_there_but_was_not_given_has_no_stand_in():
    touch("north/1.jpg", "south/1.jpg")
    assert in_list(["north/1.jpg"], ["south/1.jpg"]) == [None]


def test_the_likeliest_folder_holds_the_most_names():
    touch("a/1.jpg", "b/1.jpg", "b/2.jpg")
    folders = [Path("a"), Path("b")]
    assert likeliest_folder(["1.jpg", "2.jpg"], folders) == Path("b")
    assert likeliest_folder(["1.jpg"], folders) == Path("a")
