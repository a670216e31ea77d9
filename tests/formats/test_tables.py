import io
import zipfile

import pytest
import xlsxwriter

from dropnet import DropnetError
from dropnet.formats import tables
from dropnet.formats.tables import Header, Row, as_text, from_text, read_header, read_rows


def is_header(cells):
    return {"a", "b"} <= set(cells)


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-x", "@y", " z", "\t=1", "'=1", "''-", "'tis", ""])
def test_a_guarded_cell_starts_no_formula_and_reads_back(cell):
    assert not as_text(cell).startswith(tuple("=+-@ \t"))
    assert from_text(as_text(cell)) == cell


@pytest.mark.parametrize("separator", ",;\t| ")
def test_both_readers_find_the_header_below_a_title(tmp_path, separator):
    text = 'My table, of today; final\r\n\r\n"a",b\r\n1,"\'=2"\r\n'.replace('",', f'"{separator}')
    text = text.replace("1,", f"1{separator}")
    file = io.StringIO(text, newline="")
    assert read_header(file, is_header) == Header(3, ["a", "b"], separator)
    assert file.read().startswith("1")
    (tmp_path / "t.csv").write_text(text, newline="")
    assert read_rows(tmp_path / "t.csv", is_header)[1:] == [Row(3, ["a", "b"]), Row(4, ["1", "=2"])]


def test_a_table_without_the_header_has_none():
    assert read_header(io.StringIO("a,c\n1,2\n"), is_header) is None


def workbook(path, fill):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        fill(book, sheet)
    return path


def test_a_stray_cell_far_away_is_refused_but_a_styled_one_is_not(tmp_path):
    path = tmp_path / "t.xlsx"
    workbook(path, lambda book, sheet: sheet.write("CV900000", "", book.add_format({"bold": 1})))
    assert read_rows(path, is_header) == [Row(1, ["a", "b"])]
    workbook(path, lambda book, sheet: sheet.write("CV900000", 1))
    with pytest.raises(DropnetError, match="spans over 10,000,000 cells"):
        read_rows(path, is_header)


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_WORKBOOK_BYTES", 2**20)
    path = workbook(tmp_path / "t.xlsx", lambda book, sheet: None)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * 2**20)
    with pytest.raises(DropnetError, match="unpacks to over 1 MiB"):
        read_rows(path, is_header)


def test_a_workbook_that_fails_its_checksum_is_refused(tmp_path):
    sound = workbook(tmp_path / "sound.xlsx", lambda book, sheet: sheet.write_row(1, 0, [777, 0]))
    path = tmp_path / "t.xlsx"
    with zipfile.ZipFile(sound) as old, zipfile.ZipFile(path, "w") as uncompressed:
        for name in old.namelist():
            uncompressed.writestr(name, old.read(name))
    path.write_bytes(path.read_bytes().replace(b">777<", b">778<"))
    with pytest.raises(DropnetError, match="Bad CRC"):
        read_rows(path, is_header)
