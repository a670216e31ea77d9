import os
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from dropnet import DropnetError
from dropnet.spec import DataSource, Vocabulary
from dropnet.train.datasets import DataSet, LabelledCrops, read_data_set, read_test_crops
from dropnet.train.datasets.split import split, training_and_validation

UPPER = ["black", "white", "red", "purple", "yellow", "gray", "blue", "green"]
LOWER = ["black", "white", "pink", "purple", "yellow", "gray", "blue", "green", "brown"]


def touch(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()


def positives(crops):
    names = np.array(crops.vocabulary.attributes)
    return [set(names[row == 1]) for row in crops.labels]


@pytest.fixture
def market(tmp_path):
    fields = ["gender", "hair", "up", "down", "clothes", "hat", "backpack", "bag", "handbag", "age"]
    fields += [f"up{colour}" for colour in UPPER] + [f"down{colour}" for colour in LOWER]
    plain = {field: [1, 1] for field in fields}
    train = plain | {"gender": [2, 1], "up": [1, 2], "age": [3, 1], "upred": [2, 1]}
    test = dict(reversed((plain | {"clothes": [2, 1], "downpink": [1, 2], "age": [4, 2]}).items()))
    train["image_index"] = np.array(["0002", "0007"], object)
    test["image_index"] = np.array(["0001", "0003"], object)
    savemat(tmp_path / "market_attribute.mat", {"market_attribute": {"train": train, "test": test}})
    touch(tmp_path / "bounding_box_train", "0002_c1s1_1.jpg", "0007_c1s1_1.jpg.jpg", "Thumbs.db")
    junk = ["0000_c1s1_1.jpg", "-1_c1s1_1.jpg", "._0001_c1s1_1.jpg"]
    touch(tmp_path / "bounding_box_test", "0001_c1s1_1.jpg", "0003_c2s1_1.jpg", *junk)
    return tmp_path


def test_market_is_read_by_field_name_and_without_junk(market, tagger):
    data = read_data_set(market)
    assert data.train.vocabulary.attributes == tagger.attributes
    assert data.train.identities == ["Market-1501:0002", "Market-1501:0007"]
    assert positives(data.train) == [
        {"female", "age_adult", "upper_red"},
        {"short_sleeves", "age_young"},
    ]
    assert positives(read_test_crops([market])) == [
        {"pants", "age_old"},
        {"lower_pink", "age_teenager"},
    ]


def test_a_damaged_market_label_file_is_named(market):
    (market / "market_attribute.mat").write_text("<html>")
    with pytest.raises(DropnetError, match=r"market_attribute\.mat is damaged"):
        read_data_set(market)


def test_the_real_market_has_its_published_counts():
    if not (folder := os.environ.get("MARKET1501")):
        pytest.skip("Set MARKET1501 to the data set's folder, which we may not redistribute.")
    data = read_data_set(Path(folder))
    assert (len(data.train), len(data.test)) == (12_936, 13_115)


CELEBA = "Wearing_Hat Male \r\n1.jpg  1 -1\r\n2.jpg -1  1\r\n3.jpg  1  1\r\n4.jpg -1 -1\r\n"
KAGGLE = "image_id,Wearing_Hat,Male\n1.jpg,1,-1\n2.jpg,-1,1\n3.jpg,1,1\n4.jpg,-1,-1\n"


@pytest.mark.parametrize(
    ("name", "text", "images"),
    [
        ("list_attr_celeba.txt", "4\r\n" + CELEBA, "img_align_celeba"),
        ("list_attr_celeba.txt", CELEBA, "Img/img_align_celeba"),
        ("list_attr_celeba.csv", KAGGLE, "img_align_celeba/img_align_celeba"),
    ],
)
def test_celeba_follows_the_official_partition(tmp_path, name, text, images):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "list_eval_partition.txt").write_text("1.jpg 0\n2.jpg 1\n3.jpg 2\n4.jpg 0\n")
    touch(tmp_path / images, "1.jpg", "2.jpg", "3.jpg")
    data = read_data_set(tmp_path)
    assert [positives(part) for part in (data.train, data.validation, data.test)] == [
        [{"wearing_hat"}],
        [{"male"}],
        [{"wearing_hat", "male"}],
    ]


def test_a_cut_off_celeba_label_file_is_refused(tmp_path):
    (tmp_path / "list_attr_celeba.txt").write_text(CELEBA[:-5])
    touch(tmp_path / "img_align_celeba", "1.jpg")
    with pytest.raises(DropnetError, match="line 5"):
        read_data_set(tmp_path)


def crops_of(identities, attribute="hat"):
    paths = [Path(f"{number}.jpg") for number in range(len(identities))]
    labels = np.ones((len(paths), 1), np.float32)
    source = DataSource("made up", "", "")
    return LabelledCrops(Vocabulary((attribute,), {}), paths, labels, identities, (source,))


def test_no_person_is_on_both_sides():
    training, validation = split(crops_of([str(row % 40) for row in range(400)]), 0.1, seed=0)
    assert (len(training), len(validation)) == (360, 40)
    assert not set(training.identities) & set(validation.identities)


def test_without_identities_validation_is_blocks_of_neighbouring_names():
    shuffled = crops_of([""] * 1000).take(np.random.default_rng(0).permutation(1000))
    numbers = sorted(int(path.stem) for path in split(shuffled, 0.1, seed=0)[1].paths)
    assert len(numbers) == 100
    assert (np.diff(numbers) > 1).sum() < 5


def test_one_person_cannot_be_split():
    with pytest.raises(DropnetError, match="at least two people"):
        split(crops_of(["a"] * 9), 0.1, seed=0)


def test_tables_of_the_same_people_are_joined_before_the_split():
    hats = crops_of([str(row % 20) for row in range(60)])
    bags = crops_of([str(row % 20) for row in range(80)], "bag").take(np.arange(80)[::-1])
    training, validation = training_and_validation([DataSet(hats), DataSet(bags)], 0.25, seed=0)
    assert (len(training), len(validation)) == (60, 20)
    assert not set(training.identities) & set(validation.identities)
    expected = [[1 if int(path.stem) < 60 else np.nan, 1] for path in training.paths]
    np.testing.assert_array_equal(training.labels, expected)


def test_tables_that_contradict_each_other_are_refused():
    hats, others = crops_of(["a", "b"]), crops_of(["a", "b"])
    others.labels[1] = 0
    with pytest.raises(DropnetError, match=r"1\.jpg is labelled both with and without hat"):
        training_and_validation([DataSet(hats), DataSet(others)], 0.5, seed=0)
