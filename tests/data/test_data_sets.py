import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from data.matlab_files import save_v73
from scipy.io import savemat
from support import PEOPLE, dropnet

from dropnet import DropnetError
from dropnet.data import DataSet, LabelledCrops, part_to_test, read_data_set
from dropnet.data.labelled import merge
from dropnet.data.split import split, training_and_validation
from dropnet.model.spec import DataSource, Vocabulary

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
    assert data.subject == "person"
    assert positives(data.train) == [
        {"female", "age_adult", "upper_red"},
        {"short_sleeves", "age_young"},
    ]
    assert positives(part_to_test(read_data_set(market))) == [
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
        (
            "list_attr_celeba.csv",
            KAGGLE.replace(",", ";").replace("1.jpg", '"1.jpg"'),
            "img_align_celeba",
        ),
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


def test_other_tables_follow_a_tables_own_split():
    hats = crops_of([str(row % 20) for row in range(20)])
    bags = crops_of([str(row % 30) for row in range(60)], "bag")
    sets = [DataSet(hats.take(np.arange(18)), hats.take(np.arange(18, 20))), DataSet(bags)]
    training, validation = training_and_validation(sets, 0.5, seed=0)
    held_out = set(map(int, validation.identities))
    assert (held_out & set(range(20)), len(held_out)) == ({18, 19}, 2 + 5)
    assert not set(training.identities) & set(validation.identities)
    assert len(training) + len(validation) == 60


def test_spellings_of_one_attribute_are_joined():
    joined = merge([crops_of(["a"], "long_hair"), crops_of(["a", "b"], "Long Hair")])
    assert (joined.vocabulary.attributes, joined.labels.tolist()) == (("long_hair",), [[1], [1]])


def test_only_keeps_the_named_attributes_and_the_crops_that_label_them(market):
    crops = read_data_set(market).train
    crops.labels[1, 2:] = np.nan
    kept = crops.only(["upper_red", "glasses", "hat", "upper_black"])
    assert kept.vocabulary.groups == {"upper": ("upper_red", "upper_black")}
    assert kept.paths == crops.paths[:1]
    np.testing.assert_array_equal(kept.labels, [[1, np.nan, 0, 0]])


def unknowns(crops):
    names = np.array(crops.vocabulary.attributes)
    return [set(names[np.isnan(row)]) for row in crops.labels]


def one_hot(names, *rows):
    return np.array([[name in row.split() for name in names] for row in rows], np.uint8)


def test_duke_joins_market_without_sharing_its_people(market, tmp_path_factory):
    duke = tmp_path_factory.mktemp("duke")
    fields = "gender top boots hat backpack bag handbag shoes upblack upwhite upred uppurple upgray"
    fields += " upblue upgreen upbrown downblack downwhite downred downgray downblue downgreen"
    part = {field: [1, 1] for field in [*fields.split(), "downbrown"]}
    part |= {"gender": [2, 1], "top": [0, 2], "upbrown": [2, 1], "shoes": [1, 2]}
    part["image_index"] = np.array(["0002", "0008"], object)
    savemat(duke / "duke_attribute.mat", {"duke_attribute": {"train": part, "test": part}})
    touch(duke / "bounding_box_train", "0002_c2_f0046182.jpg", "0008_c1_f0000001.jpg")
    crops = read_data_set(duke).train
    assert positives(crops) == [{"female", "upper_brown"}, {"long_top", "light_shoes"}]
    assert unknowns(crops) == [{"long_top"}, set()]
    both = merge([read_data_set(market).train, crops])
    assert both.people().tolist() == [0, 1, 2, 3]
    assert {"upper_yellow", "upper_brown"} < set(both.vocabulary.groups["upper"])
    assert [source.name for source in both.sources] == ["Market-1501", "DukeMTMC-reID"]


@pytest.mark.parametrize("save", [savemat, save_v73])
def test_lfwa_follows_the_official_partition(tmp_path, save):
    names = ["Ann_Lee\\Ann_Lee_0001.jpg", "Bo\\Bo_0001.jpg", "Bo\\Bo_0002.jpg", "Cy\\Cy_0001.jpg"]
    labels = {
        "name": np.array(names, object),
        "AttrName": np.array(["Male", "Wearing_Hat"], object),
        "label": np.array([[0, 1], [1, 0], [1, 1], [0, 0]]),
    }
    save(tmp_path / "lfw_att_40.mat", labels)
    parts = {"indices_img_train": np.array([3, 2]), "indices_img_test": np.array([4, 1])}
    save(tmp_path / "indices_train_test.mat", parts)
    touch(tmp_path / "lfw/Ann_Lee", "Ann_Lee_0001.jpg")
    touch(tmp_path / "lfw/Bo", "Bo_0001.jpg", "Bo_0002.jpg")
    data = read_data_set(tmp_path)
    assert positives(data.train) == [{"male"}, {"male", "wearing_hat"}]
    assert positives(data.test) == [{"wearing_hat"}]
    assert data.train.identities + data.test.identities == ["LFW:Bo", "LFW:Bo", "LFW:Ann_Lee"]


@pytest.fixture
def pa100k(tmp_path):
    names = "Female AgeOver60 Age18-60 AgeLess18 Front Side Back Hat HandBag ShoulderBag Backpack"
    names = [*names.split(), "ShortSleeve", "UpperLogo", "Trousers", "Shorts", "Skirt&Dress"]
    variables = {"attributes": np.array(names, object)}
    rows = ["Female Skirt&Dress ShoulderBag Age18-60", "Trousers ShortSleeve UpperLogo", "Shorts"]
    for part in ("train", "val", "test"):
        variables[f"{part}_images_name"] = np.array([f"{part}{i}.jpg" for i in range(3)], object)
        variables[f"{part}_label"] = one_hot(names, *rows)
    savemat(tmp_path / "annotation.mat", variables)
    (tmp_path / "data").mkdir()
    for number in range(3):
        shutil.copy(PEOPLE[number], tmp_path / f"data/train{number}.jpg")
    return tmp_path


def test_pa100k_gets_our_names_where_they_mean_the_same(pa100k):
    touch(pa100k / "data", "val1.jpg", "test2.jpg")
    data = read_data_set(pa100k)
    assert positives(data.train) == [
        {"female", "short_lower", "bag", "age_18_60"},
        {"pants", "short_sleeves", "upper_logo"},
        {"pants", "short_lower", "shorts"},
    ]
    assert [part.paths[0].name for part in (data.validation, data.test)] == [
        "val1.jpg",
        "test2.jpg",
    ]
    assert "5 of the 9" in data.notes[0]


@pytest.mark.slow
def test_training_images_test_only_a_model_that_did_not_train_on_the_set(pa100k, model_copy):
    command = ["eval", "-m", model_copy, "--data", pa100k, "--json"]
    assert json.loads(dropnet(*command).stdout)["crops"] == 3
    spec = json.loads((model_copy / "spec.json").read_text())
    spec["provenance"]["data"][0]["name"] = "PA-100K"
    (model_copy / "spec.json").write_text(json.dumps(spec))
    assert "none of its data set's test" in dropnet(*command).stderr


def test_peta_is_split_by_person_and_a_second_colour_breaks_no_group(tmp_path):
    garments = ["Trousers", "Jeans", "Suits", "Shorts", "HotPants", "Capri", "ShortSkirt"]
    names = [f"lowerBody{name}" for name in [*garments, "LongSkirt", "Grey"]]
    names += [f"upperBody{name}" for name in ("ShortSleeve", "NoSleeve", "LongSleeve")]
    names += ["upperBodyRed", "upperBodyBlue", "upperBodyPink"]
    names += ["personalMale", "personalFemale", "personalLess30", "carryingMessengerBag"]
    labels = one_hot(
        names,
        "personalMale lowerBodyJeans lowerBodyGrey upperBodyLongSleeve upperBodyRed upperBodyBlue",
        "personalMale",
        "personalFemale lowerBodyShortSkirt upperBodyNoSleeve upperBodyRed personalLess30",
        "carryingMessengerBag lowerBodyLongSkirt",
    )
    numbers = [[1, 5, 1, 9], [2, 5, 1, 9], [3, 6, 2, 9], [4, 6, 2, 9]]
    peta = {"data": np.hstack([numbers, labels]), "attribute": np.array(names, object)}
    savemat(tmp_path / "PETA.mat", {"peta": peta})
    touch(tmp_path / "images", "00001.png", "00003.png", "00004.png")
    crops = part_to_test(read_data_set(tmp_path))
    assert crops.people().tolist() == [0, 1, 1]
    assert [{n for n in row if "_body_" not in n} for row in positives(crops)] == [
        {"pants", "lower_gray"},
        {"female", "short_lower", "short_sleeves", "upper_red", "personal_less_30"},
        {"bag"},
    ]
    assert unknowns(crops) == [
        {"upper_red", "upper_blue"},
        set(),
        {"female", "short_sleeves", "short_lower"},
    ]


@pytest.mark.parametrize("spell", [str, str.upper])
def test_upar_finds_its_images_and_keeps_its_ages_apart_from_ours(tmp_path, spell):
    header = "# image,Age-Adult,Gender-Female,UpperBody-Color-Grey,LowerBody-Type-Trousers&Shorts,"
    header = spell(header + "Accessory-Bag\n")
    touch(tmp_path / "annotations/phase1")
    (tmp_path / "annotations/phase1/train.csv").write_text(
        f"{header}Market1501/bounding_box_train/0002_c1s1_1.jpg,1,0,1,0,0\nPETA/images/1.png,0,0,0,0,0"
    )
    (tmp_path / "annotations/phase1/val.csv").write_text(f"{header}PA100k/1.jpg,0,1,0,1,1\n")
    touch(tmp_path / "Market1501/bounding_box_train", "0002_c1s1_1.jpg")
    touch(tmp_path / "PA100k", "1.jpg")
    data = read_data_set(tmp_path)
    assert positives(data.train) == [{"upar_age_adult", "upper_gray"}]
    assert positives(data.validation) == [{"female", "pants", "accessory_bag"}]
    assert data.train.identities == ["Market-1501:0002"]
    assert [source.name for source in data.train.sources] == ["UPAR", "Market-1501"]


MAAD = (
    "Filename,Identity,Male,Bald\nn000002/1.jpg,2,1,0\nn000002/2.jpg,2,1,1\nn000001/1.jpg,1,-1,1\n"
)


def test_zero_is_unknown_in_maad_face(tmp_path):
    (tmp_path / "MAAD_Face.csv").write_text(MAAD)
    touch(tmp_path / "train/n000002", "1.jpg")
    touch(tmp_path / "test/n000001", "1.jpg")
    data = read_data_set(tmp_path / "MAAD_Face.csv")
    assert (positives(data.train), unknowns(data.train)) == ([{"male"}], [{"bald"}])
    assert (data.test.labels.tolist(), data.test.identities) == ([[0, 1]], ["VGGFace2:n000001"])
    assert data.subject == "face"
    assert re.search("CC BY-SA 4.0.*Withdrawn", data.train.sources[1].terms)


def test_zero_is_no_in_a_table_that_only_shares_maad_faces_header(tmp_path):
    (tmp_path / "mine.csv").write_text("Filename,Identity,Male\na.jpg,2,0\n")
    touch(tmp_path, "a.jpg")
    assert read_data_set(tmp_path / "mine.csv").train.labels.tolist() == [[0]]


@pytest.mark.parametrize(("cell", "message"), [("2", "row 3, column 'Bald'"), ("", "damaged")])
def test_a_wrong_value_in_maad_face_is_refused(tmp_path, cell, message):
    (tmp_path / "MAAD_Face.csv").write_text(MAAD.replace("2,1,1", f"2,1,{cell}"))
    with pytest.raises(DropnetError, match=message):
        read_data_set(tmp_path / "MAAD_Face.csv")


@pytest.mark.parametrize("end", ["", ",", "\t", " ,\n,,"])
def test_paddle_lists_take_their_names_from_the_label_list(tmp_path, end):
    (tmp_path / "train_list.txt").write_text(f"in/a b.jpg\t0,1{end}\r\nin/c.jpg\t1,1{end}\r\n")
    (tmp_path / "val_list.txt").write_text(f"in/d.jpg\t1,0{end}\n")
    touch(tmp_path / "in", "a b.jpg", "c.jpg", "d.jpg")
    assert read_data_set(tmp_path / "val_list.txt").train.labels.tolist() == [[1, 0]]
    (tmp_path / "label_list.txt").write_text("0 hat\n1 long hair\n")
    data = read_data_set(tmp_path)
    assert positives(data.train) == [{"long hair"}, {"hat", "long hair"}]
    assert positives(data.validation) == [{"hat"}]


def test_a_folder_of_several_tables_is_not_guessed_at(tmp_path):
    touch(tmp_path, "labels.csv", "labels (old).xlsx", "~$labels.xlsx")
    with pytest.raises(DropnetError, match=r"tables \(labels \(old\).xlsx, labels.csv\)"):
        read_data_set(tmp_path)


def test_upars_own_split_may_share_a_person(tmp_path):
    for camera, part in enumerate(("train", "test")):
        names = [f"{person}_c{camera}s1_1.jpg" for person in ("0002", "0000")]
        touch(tmp_path / "Market1501", *names)
        rows = (f"Market1501/{name},1" for name in names)
        (tmp_path / f"{part}.csv").write_text("\n".join(["# image,Gender-Female", *rows]))
    data = read_data_set(tmp_path)
    assert data.test.identities == ["Market-1501:0002", ""]
    assert "share people: 1," in data.notes[-1]


def set_in(folder, identities, attribute):
    crops = crops_of(identities, attribute)
    return DataSet(replace(crops, paths=[folder / path for path in crops.paths]))


def labelled_counts(crops):
    return (~np.isnan(crops.labels)).sum(axis=0).tolist()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("official", [False, True])
@pytest.mark.parametrize("name", [lambda row: "", lambda row: str(row // 2)])
def test_a_small_set_beside_a_large_one_gets_its_share(name, official, seed):
    large = set_in("large", [name(row) for row in range(1000)], "hat")
    small = set_in("small", [name(row) for row in range(40)], "vest")
    sets = [large, small]
    if official:
        sets.append(DataSet(*(set_in(part, [""], "hat").train for part in ("train", "val"))))
    training, validation = training_and_validation(sets, 0.1, seed)
    assert labelled_counts(validation) == [100 + official, 4]
    assert set(training.identities) & set(validation.identities) <= {""}


def test_tables_of_neighbouring_frames_share_their_blocks():
    even = crops_of([""] * 1000).take(np.arange(0, 1000, 2))
    every = crops_of([""] * 1000, "bag")
    training, validation = training_and_validation([DataSet(even), DataSet(every)], 0.1, seed=0)
    assert (len(training), labelled_counts(validation)) == (900, [50, 100])
    assert (np.diff(sorted(int(path.stem) for path in validation.paths)) > 1).sum() < 5


@pytest.mark.parametrize("people", [1, 2])
def test_many_tiny_sets_give_up_only_their_share(people):
    sets = [set_in(str(n), [f"{n}.{who}" for who in range(people)], "hat") for n in range(20)]
    assert len(training_and_validation(sets, 0.1, seed=0)[1]) == 2 * people
