import csv
import json
from datetime import datetime

import numpy as np
import pytest
import xlsxwriter
from support import FIXED_MODEL, PEOPLE, dropnet

from dropnet import DropnetError
from dropnet.data import LabelledCrops, part_to_test, read_data_set
from dropnet.data.labelled import merge
from dropnet.data.split import training_and_validation
from dropnet.data.summary import describe
from dropnet.data.table.write import table_rows
from dropnet.model.spec import DataSource, Vocabulary

CLEAN = "image,person_id,hat,bag\nin/a.jpg,7,1,0\nin/b.jpg,7,0,\nin/c.jpg,8,0,1\n"


def touch(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()


def read(tmp_path, text, encoding="utf-8"):
    touch(tmp_path / "in", "a.jpg", "b.jpg", "c.jpg")
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return read_data_set(tmp_path / "labels.csv").train


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My labels\n\n" + CLEAN.replace("\nin/b", "\n,,,\n\nin/b"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace(",1", ",Yes").replace(",0", ",FALSE"),
        CLEAN.replace(",0", ",-1"),
        CLEAN.replace(",1", ",1.000e+00").replace(",0", ",0E+00"),
        CLEAN.replace(",1", ",1.0").replace("a.jpg,7", "a.jpg,7.0").replace(",\n", ",NaN\n"),
        CLEAN.replace("person_id", "Person ID"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",1", ",WAHR").replace(",0", ",FALSCH"),
        CLEAN.replace("in/", "D:\\Our data\\IN\\"),
        CLEAN.replace("in/", "/home/someone/in/"),
        CLEAN.replace("in/a.jpg", ".\\In\\A.JPG"),
        CLEAN.replace("image", ",image").replace("in/", "0,in/"),
        CLEAN.replace("bag\n", "bag,note\n").replace("1,0\n", '1,0,"see; b.jpg,\nabove"\n'),
        CLEAN + CLEAN,
        CLEAN.replace("a.jpg,7,1", "a.jpg,7\u200b,1\u200b"),
    ],
)
def test_tables_as_people_save_them_give_the_clean_result(tmp_path, text):
    assert_clean(tmp_path, read(tmp_path, text))


def assert_clean(tmp_path, crops):
    assert crops.vocabulary.attributes == ("hat", "bag")
    assert crops.paths == [tmp_path / "in" / name for name in ("a.jpg", "b.jpg", "c.jpg")]
    assert crops.identities == ["7", "7", "8"]
    np.testing.assert_array_equal(crops.labels, [[1, 0], [0, np.nan], [0, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("8,0,1", "8,maybe,1"), "row 4, column 'hat': 'maybe'"),
        (CLEAN.replace("8,0,1", "8,-1,1"), "both 0 .* and -1"),
        (CLEAN.replace("8,0,1", "8,0"), "row 4: 3 cells"),
        (CLEAN.replace("8,0,1", "8,0,1,1"), "row 4: column 5"),
        (CLEAN.replace("bag", "hat"), "two columns are named 'hat'"),
        (CLEAN.replace("c.jpg", "a.jpg"), "rows 2 and 4"),
        (CLEAN.replace("in/c.jpg", "Total"), "row 4, column 1: 'Total'"),
        (CLEAN.replace("in/a.jpg", "in/a"), "row 2"),
        (CLEAN.partition("\n")[2], "needs a header"),
        ("Title\n" + CLEAN.partition("\n")[2], "no name in the header"),
        ("image,hat,bag\n0001,yes,no\n0002.jpg,no,yes", "row 2, column 1: '0001'"),
        ("image,hat,bag\n0001,t,f\n0002.jpg,f,t", "row 2, column 1: '0001'"),
        (CLEAN.replace("bag\n", "bag\nfile,who,any hat,any bag\n"), "rows 1 and 2"),
        (CLEAN.replace("in/b", '"in/b'), "row 3: .*quotes"),
        ("", "no row with an image"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_place(tmp_path, text, message):
    with pytest.raises(DropnetError, match=message):
        read(tmp_path, text)


def test_an_unknown_identity_is_no_person(tmp_path):
    assert read(tmp_path, CLEAN.replace(",7,", ",NaN,")).identities == ["", "", "8"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(DropnetError, match="CSV UTF-8"):
        read(tmp_path, CLEAN.replace("hat", "béret"), encoding)


def table_of(tmp_path, **columns):
    """A data set with these columns."""
    names = [f"{row}.jpg" for row in range(len(next(iter(columns.values()))))]
    touch(tmp_path, *names)
    with (tmp_path / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [["image", *columns], *zip(names, *columns.values(), strict=True)]
        )
    return read_data_set(tmp_path / "labels.csv")


def test_a_column_of_categories_becomes_a_group(tmp_path):
    crops = table_of(
        tmp_path,
        **{"Upper Colour": ["Red", "light  grey", " RED.", "Light-Gray", "None", "", "#REF!"]},
        gender=["male", "Female", "", "male", "male", "male", "male"],
    ).train
    assert crops.vocabulary.groups == {
        "upper_colour": ("upper_colour_light_gray", "upper_colour_red"),
        "gender": ("gender_female", "gender_male"),
    }
    unknown = [np.nan] * 2
    np.testing.assert_array_equal(
        crops.labels[:, :2], [[0, 1], [1, 0], [0, 1], [1, 0], [0, 0], unknown, unknown]
    )
    np.testing.assert_array_equal(crops.labels[:3, 2:], [[0, 1], [1, 0], unknown])


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("camera", [0, 1]),
        ("Cam ID", [0, 1]),
        ("cameraName", ["north", "south"]),
        ("entrance camera", ["north", "south"]),
        ("Time of day", ["morning", "evening"]),
        ("seen", ["2026-03-01 08:00", "2026-03-01 09:30"]),
        ("Notes", ["blurry", ""]),
        ("Labelled by", ["A", "B"]),
        ("checked", ["yes", "no"]),
        ("height", ["1,75", "1,80"]),
        ("seen", ["31 Jan 2024", "March 1st, 2024"]),
        ("height", ["175 cm", "180 cm"]),
        ("height", ["1.75", "1.80", "about 1.70"]),
        ("why", ["the hat is partly hidden", ""]),
        ("spare", ["", ""]),
        ("note:glasses", [0, 1]),
    ],
)
def test_a_column_that_is_no_attribute_is_named_and_not_learned(tmp_path, title, cells):
    data = table_of(tmp_path, **{title: cells * 4}, hat=[1, 0] * 2 * len(cells))
    assert data.train.vocabulary.attributes == ("hat",)
    assert data.notes[0].startswith(f"Column {title!r} is not learned: it")


def test_attributes_that_sound_like_bookkeeping_are_learned(tmp_path):
    titles = ["holding camera", "No_Beard", "track suit", "person", "label:camera"]
    crops = table_of(tmp_path, **{title: [1, 0] for title in titles}, **{"label:age": [1, 3]}).train
    assert crops.vocabulary.attributes == (*titles[:4], "camera", "age_1", "age_3")


@pytest.mark.parametrize("title", ["Person No.", "identity", "TrackID", "id", "person", "pid"])
def test_an_identity_column_names_people(tmp_path, title):
    crops = table_of(tmp_path, **{title: ["P1", "p1", "P2"]}, hat=[1, 1, 0]).train
    assert (crops.vocabulary.attributes, crops.people().tolist()) == (("hat",), [0, 0, 1])


def test_an_id_that_only_numbers_the_rows_is_no_identity(tmp_path):
    assert table_of(tmp_path, id=[5, 6, 7], hat=[1, 1, 0]).train.identities == [""] * 3


def test_a_track_stands_in_where_the_person_is_blank(tmp_path):
    data = table_of(tmp_path, person_id=[1, 1, "", "", ""], track=[7, 8, 8, 1, 1], hat=[1] * 5)
    assert data.train.people().tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"hat": [1, 0, 2, 1]}, "row 4, column 'hat': '2' is not a label"),
        ({"hat": ["no", "no", "yse"]}, "row 4, column 'hat': 'yse'"),
        ({"hat": ["", "x", "x"]}, "row 3, column 'hat': 'x'"),
        ({"age": [2, 3, 4, 2, 3, 4]}, "row 2, column 'age': '2' could be .*'label:age'"),
        ({"age": [2, 3, 2, 3, 2, "old"]}, "row 2, column 'age': '2' could be"),
        ({"upper": ["red", "-", "blue"]}, "row 3, column 'upper': '-'"),
        ({"upper": ["black"] * 10 + ["blakc"]}, "row 12, column 'upper': 'blakc' .* 'black'"),
        ({"upper=red": [1, "blue"]}, "row 3, column 'upper=red': 'blue'"),
        ({"upper": ["red", "blue"], "Upper Red": [1, 0]}, "two columns are named 'Upper Red'"),
        ({"hat": [1, 0], "split": ["train", "tset"]}, "row 3, column 'split': 'tset'"),
        ({"hat": [1, 0], "split": ["train", "hidden"]}, "row 3, column 'split': 'hidden'"),
        (
            {"hat": [1, 0], "identity": [7, 7], "split": ["train", "val"]},
            "row 3, column 'split': person '7' .* row 2",
        ),
        ({"camera": [0, 1]}, "no attribute columns. Column 'camera'"),
    ],
)
def test_an_ambiguous_cell_is_refused_with_its_row_and_column(tmp_path, columns, message):
    with pytest.raises(DropnetError, match=message):
        table_of(tmp_path, **columns)


@pytest.mark.parametrize("title", ["Split", "set"])
def test_a_split_column_is_obeyed(tmp_path, title):
    data = table_of(tmp_path, hat=[1] * 5, **{title: ["Train", "val", "TEST", "", "Validation"]})
    parts = (*training_and_validation([data], 0.5, seed=0), part_to_test(data))
    assert [[path.stem for path in part.paths] for part in parts] == [["0", "3"], ["1", "4"], ["2"]]


def test_a_missing_image_is_left_out_and_listed(tmp_path):
    read(tmp_path, CLEAN.replace("b.jpg", "gone.jpg"))
    data = read_data_set(tmp_path / "labels.csv")
    assert (data.train.identities, data.missing) == (["7", "8"], (tmp_path / "in/gone.jpg",))


@pytest.mark.parametrize(
    ("folder", "place"), [("out/", "at {}/out/a.jpg"), ("C:\\in\\x", "there, nor under {}")]
)
def test_when_most_images_are_missing_the_message_shows_where_we_looked(tmp_path, folder, place):
    with pytest.raises(DropnetError, match="3 of its 3 images are missing") as refusal:
        read(tmp_path, CLEAN.replace("in/", folder))
    assert place.format(tmp_path) in str(refusal.value)


def test_a_foreign_path_that_fits_two_files_is_refused(tmp_path):
    touch(tmp_path, "a.jpg")
    with pytest.raises(DropnetError, match=r"row 2: .*a\.jpg could be"):
        read(tmp_path, CLEAN.replace("in/", "C:\\work\\in\\"))


def test_a_missing_image_does_not_take_the_place_of_a_namesake(tmp_path):
    touch(tmp_path, "d.jpg")
    crops = read(tmp_path, (CLEAN + "in/d.jpg,9,1,1\n").replace("in/", "C:\\work\\in\\"))
    assert crops.identities == ["7", "7", "8"]


def workbook(tmp_path, fill):
    touch(tmp_path / "in", "a.jpg", "b.jpg", "c.jpg")
    with xlsxwriter.Workbook(tmp_path / "labels.xlsx") as book:
        book.add_worksheet("Read me").write(0, 0, "Blank means not sure.")
        sheet = book.add_worksheet("Labels")
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Labels!$C$5:$C$6"})
        book.add_chartsheet().set_chart(chart)
        sheet.write(1, 1, "My labels")
        sheet.write_row(3, 1, ["image", "person_id", "hat", "bag", "when"])
        sheet.write_row(4, 1, ["in\\a.jpg", 7, True, "no"])
        sheet.write_row(5, 1, ["in\\b.jpg", 7, 0])
        sheet.write_row(7, 1, ["in\\c.jpg", 8, False, 1])
        sheet.write(4, 5, datetime(2026, 3, 1), book.add_format({"num_format": "d.m.yyyy"}))
        fill(book, sheet)
    return read_data_set(tmp_path / "labels.xlsx").train


@pytest.mark.parametrize(
    "fill", [lambda book, sheet: None, lambda book, sheet: sheet.merge_range(4, 2, 5, 2, 7)]
)
def test_a_workbook_gives_the_clean_result(tmp_path, fill):
    assert_clean(tmp_path, workbook(tmp_path, fill))


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda book, sheet: sheet.write(7, 3, "maybe"), "row 8, column 'hat': 'maybe'"),
        (
            lambda book, sheet: book.add_worksheet("Old").write_row(0, 0, ["a.jpg", 1]),
            "Labels, Old",
        ),
    ],
)
def test_an_ambiguous_workbook_is_refused_with_the_cause(tmp_path, fill, message):
    with pytest.raises(DropnetError, match=message):
        workbook(tmp_path, fill)


def test_a_written_table_reads_back_the_same(tmp_path):
    names = ["=1+1", "-x", "x", "'@y", "upper_red", "camera", "upper_blue", "front", "a=b", "split"]
    names += ["image", "identity", "never known"]
    groups = {"upper": ("upper_red", "upper_blue"), "view": ("front",)}
    labels = np.random.default_rng(0).choice([0, 1, np.nan], (4, len(names))).astype(np.float32)
    labels[:, [4, 6]] = [[0, 0], [1, 1], [np.nan, 1], [0, np.nan]]
    labels[:, -1] = np.nan
    files = ["=a.jpg", "b, 'c';.jpg", "é.jpg", "d.jpg"]
    touch(tmp_path / "in", *files)
    sources = (
        DataSource("@Set", "A, B; C", "Research only"),
        DataSource("a.csv", "Me", "", labelled_by="A model"),
    )
    paths = [tmp_path / "in" / name for name in files]
    people = ["Set:0002", "+Ann", "", "007"]
    crops = LabelledCrops(Vocabulary(tuple(names), groups), paths, labels, people, sources)
    rows = table_rows(crops, {"split": ["train", "train", "val", "val"]})
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert {"upper=red", "upper=blue"} < set(rows[2])
    with (tmp_path / "saved.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    data = read_data_set(tmp_path / "saved.csv")
    for part, kept in ((data.train, slice(2)), (data.validation, slice(2, 4))):
        assert (part.vocabulary, part.sources) == (crops.vocabulary, sources)
        assert (part.paths, part.identities) == (paths[kept], people[kept])
        np.testing.assert_array_equal(part.labels, labels[kept])


def test_the_summary_says_what_was_understood(tmp_path):
    table_of(
        tmp_path,
        person_id=[1, 1, 2, 3, 4],
        split=["train", "train", "train", "val", "val"],
        hat=[1, "", 0, 0, 1],
        upper=["red", "red", "blue", "red", "red"],
        camera=[0, 1, 0, 1, 0],
    )
    (tmp_path / "4.jpg").unlink()
    sets = [read_data_set(tmp_path / "labels.csv")]
    text = " ".join(" ".join(describe(sets, *training_and_validation(sets, 0.1, 0))).split())
    for fact in (
        "4 crops of 3 people",
        "'camera' is not learned",
        f"Missing images, left out: 1 ({tmp_path / '4.jpg'})",
        "3 attributes, 3 training crops, 1 validation crops",
        "hat 1 2 1 upper_blue 1 3 0 upper upper_red 3 1 0 upper",
        "left out of the means: hat, upper_blue, upper_red",
    ):
        assert fact in text
    assert "cannot be learned" not in text


@pytest.mark.slow
def test_eval_matches_spellings_and_reports_a_missing_image(tmp_path):
    rows = [f"{path},{row % 2}" for row, path in enumerate(PEOPLE[:3])]
    (tmp_path / "labels.csv").write_text("\n".join(["image,Long Hair", *rows, "gone.jpg,1"]))
    done = dropnet("eval", "-m", FIXED_MODEL, "--data", tmp_path / "labels.csv", "--json")
    figures = json.loads(done.stdout)
    assert (done.returncode, figures["crops"], figures["positives"]["long_hair"]) == (1, 3, 1)
    assert "gone.jpg" in done.stderr


@pytest.mark.parametrize("title", ["person_id", "track_id", "id"])
@pytest.mark.parametrize("nobody", [-1, "-1.0", "None", "unknown", "Untracked", "not tracked", "-"])
def test_a_placeholder_is_no_identity(tmp_path, title, nobody):
    data = table_of(tmp_path, **{title: [nobody, nobody, 0, 0, 12]}, hat=[1] * 5)
    assert data.train.identities == ["", "", "0", "0", "12"]


def test_untracked_rows_do_not_follow_a_person_or_a_part(tmp_path):
    columns = {"person_id": [5, -1, -1], "track": [-1, -1, -1], "split": ["train", "train", "val"]}
    data = table_of(tmp_path, **columns, hat=[1] * 3)
    assert data.train.identities + data.validation.identities == ["5", "", ""]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["t", "f", "\\N"], [1, 0, np.nan]),
        (["T", "F", "NA"], [1, 0, np.nan]),
        (["f", "f"], [0, 0]),
        (["T", "FALSE"], [1, 0]),
        (["yes", "Not visible", "can't tell", "no"], [1, np.nan, np.nan, 0]),
    ],
)
def test_other_spellings_of_yes_no_and_unknown(tmp_path, cells, labels):
    crops = table_of(tmp_path, hat=cells).train
    assert crops.vocabulary.attributes == ("hat",)
    np.testing.assert_array_equal(crops.labels[:, 0], labels)


def test_a_stray_among_t_and_f_is_refused(tmp_path):
    with pytest.raises(DropnetError, match="row 5, column 'hat': 'r'"):
        table_of(tmp_path, hat=list("tftr"))


@pytest.mark.parametrize(
    ("title", "cells", "members"),
    [
        ("kind", ["M", "F"], ("kind_f", "kind_m")),
        ("sex", ["F", "F"], ("sex_f",)),
        ("top", ["red", "not_visible", "Occluded", "don't know"], ("top_red",)),
        ("face", ["visible", "occluded"], ("face_occluded", "face_visible")),
    ],
)
def test_a_word_is_a_category_only_where_it_names_one(tmp_path, title, cells, members):
    assert table_of(tmp_path, **{title: cells}).train.vocabulary.groups == {title: members}


@pytest.mark.parametrize(
    "columns",
    [
        {"customer_id": [71, 71, 72]},
        {"Visitor": [710, 710, 720]},
        {"badge no": [710, 710, 720], "track": [1, 2, 3]},
    ],
)
def test_a_column_that_may_name_people_is_read_but_never_split(tmp_path, columns):
    data = table_of(tmp_path, **columns, hat=[1] * 3)
    assert len(data.train) == 3
    with pytest.raises(DropnetError, match="head it 'person_id'"):
        training_and_validation([data], 0.5, 0)


@pytest.mark.parametrize(
    "columns",
    [
        {"customer_id": [71, 72, 73]},
        {"camera_id": [71, 71, 72]},
        {"task_id": [71, 71, 72]},
        {"height": [171, 171, 182]},
        {"note:customer_id": [71, 71, 72]},
        {"customer_id": [71, 71, 72], "identity": [1, 1, 2]},
    ],
)
def test_a_column_that_cannot_mix_up_people_is_only_left_out(tmp_path, columns):
    data = table_of(tmp_path, **columns, hat=[1] * 3)
    assert (data.train.vocabulary.attributes, data.unclear_people) == (("hat",), "")


def test_repeating_numbers_under_an_unknown_heading_say_how_to_name_people(tmp_path):
    notes = table_of(tmp_path, Kunde=[71, 71, 72], camera_id=[71, 71, 72], hat=[1] * 3).notes
    assert ["person_id" in note for note in notes[:2]] == [True, False]


@pytest.mark.parametrize("name", ["{:04}_c{}s1.jpg", "p{}/{}.jpg", "Ada_{:c}x_{}.jpg"])
def test_class_folders_with_several_crops_of_each_person_need_their_own_split(tmp_path, name):
    for person in range(97, 109):
        kind = "hat" if person % 2 else "no_hat"
        for view in range(2):
            path = tmp_path / kind / name.format(person, view)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(path))
    data = read_data_set(tmp_path)
    with pytest.raises(DropnetError, match="may show one person"):
        training_and_validation([data], 0.5, 0)
    (tmp_path / "val/hat").mkdir(parents=True)
    touch(tmp_path, "val/hat/other.jpg")
    data = read_data_set(tmp_path)
    assert (len(data.train), data.unclear_people) == (24, "")


def tables(folder, header, **rows):
    for name, lines in rows.items():
        touch(folder, *(line.partition(",")[0] for line in lines.split()))
        (folder / f"{name}.csv").write_text("\n".join([header, *lines.split()]))
    return [folder / f"{name}.csv" for name in rows]


def test_a_category_is_no_for_those_that_only_another_table_has(tmp_path):
    first = "a.jpg,red b.jpg,none c.jpg, d.jpg,other"
    files = tables(tmp_path, "image,top", first=first, second="e.jpg,green")
    crops = merge([read_data_set(file).train for file in files])
    assert crops.vocabulary.groups == {"top": ("top_other", "top_red", "top_green")}
    np.testing.assert_array_equal(
        crops.labels, [[0, 1, 0], [0, 0, 0], [np.nan] * 3, [1, 0, np.nan], [0, 0, 1]]
    )


@pytest.mark.parametrize(("cell", "labels"), [("red", [0, 1]), ("none", [0, 0])])
def test_a_validation_table_says_no_to_a_category_that_it_lacks(tmp_path, cell, labels):
    tables(tmp_path, "image,top", train="a.jpg,red b.jpg,pink", val=f"c.jpg,{cell}")
    _, validation = training_and_validation([read_data_set(tmp_path)], 0.1, seed=0)
    assert validation.vocabulary.attributes == ("top_pink", "top_red")
    assert validation.labels.tolist() == [labels]


def test_two_tables_may_not_give_one_image_two_categories(tmp_path):
    files = tables(tmp_path, "image,top", first="a.jpg,red", second="a.jpg,green")
    with pytest.raises(DropnetError, match="with and without top_red"):
        merge([read_data_set(file).train for file in files])


def test_a_yes_is_no_for_the_rest_of_a_models_group(tmp_path):
    model = Vocabulary(("top_red", "top_blue", "top_logo"), {"top": ("top_red", "top_blue")})
    crops = table_of(tmp_path, **{"top=red": [1, 0, 0], "top=pink": [0, 1, 0]}).train
    np.testing.assert_array_equal(
        crops.labels_in(model), [[1, 0, np.nan], [0, 0, np.nan], [0, np.nan, np.nan]]
    )


@pytest.mark.parametrize("part", ["val", "test"])
@pytest.mark.parametrize(
    ("row", "message"), [("./a.jpg,,1", r"images: 1, .*a\.jpg"), ("c.jpg,ANN,1", "people: 1, .*nn")]
)
def test_a_folders_tables_may_share_no_image_or_person(tmp_path, part, row, message):
    tables(tmp_path, "image,identity,hat", train="a.jpg,Ann,1 b.jpg,-1,0", **{part: "d.jpg,-1,1"})
    assert len(part_to_test(read_data_set(tmp_path))) == 1
    tables(tmp_path, "image,identity,hat", **{part: row})
    with pytest.raises(DropnetError, match=f"(?i){part}.csv.* share {message}"):
        read_data_set(tmp_path)


@pytest.mark.parametrize("name", ["labels.xls", "labels.ODS"])
def test_other_workbooks_are_refused_with_the_way_out(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(DropnetError, match=r"does not read .* as \.xlsx"):
        read_data_set(tmp_path / name)
