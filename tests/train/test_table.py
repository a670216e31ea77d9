import numpy as np
import pytest

from dropnet import DropnetError
from dropnet.train.datasets import read_data_set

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
    ],
)
def test_tables_as_people_save_them_give_the_clean_result(tmp_path, text):
    crops = read(tmp_path, text)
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
        (CLEAN.replace("bag\n", "bag\nfile,who,any hat,any bag\n"), "rows 1 and 2"),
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
