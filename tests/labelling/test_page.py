from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dropnet.data import read_data_set

RED_TOP = ("--attribute", "red_top=a person in a red top")
ONE_TOP = (*RED_TOP, "--attribute", "blue_top=a blue top", "--one-of", "top=red_top,blue_top")


@pytest.fixture
def review(label, open_file):
    def review(*options):
        assert label(*options).exit_code == 0
        return open_file(Path("labels-review/review.html").absolute())

    return review


def save(page):
    with page.expect_download() as started:
        page.get_by_role("button", name="Save corrections").click()
    started.value.save_as("downloads/corrections.csv")
    return "--corrections", "downloads/corrections.csv"


def labels():
    return read_data_set(Path("labels.csv")).train.labels


def test_the_page_asks_about_the_doubtful_crop_first_and_its_answer_is_used(draw, review, label):
    doubtful = '2,"<b>é.png'
    draw("0.png", "red"), draw("1.png", "red"), draw(doubtful, (125, 85, 85))
    draw("3.png", "blue"), draw("4.png", "blue")
    page = review(*RED_TOP, "--questions", 1)
    assert page.locator(".file").first.inner_text() == doubtful
    changes = ["left unknown", *["labelled yes"] * 2, *["labelled no"] * 2]
    assert page.locator(".change").all_inner_texts() == changes
    assert "2 yes · 2 no · 1 unknown" in page.locator("#summary").inner_text()
    assert page.locator("#summary img").count() == 2
    for key in ("Shift+A", "y"):  # Nothing answers in bulk.
        page.keyboard.press(key)
    assert page.locator("#progress").inner_text() == "1 yes · 0 no · 4 open"
    label(*RED_TOP, *save(page))
    assert_array_equal(labels().ravel(), [1, 1, 1, 0, 0])


def test_answers_outlast_a_page_with_other_crops_attributes_and_questions(draw, review, label):
    draw("1.png", "red")
    review(*RED_TOP).keyboard.press("n")
    for number in range(30):
        draw(f"0-{number}.png", "red")
    options = ("--attribute", "camera=a person with a camera", *RED_TOP, "--questions", 1)
    page = review(*options)
    page.get_by_label("State").select_option(label="Answered no")
    assert page.locator(".file").all_inner_texts() == ["1.png"]
    label(*options, *save(page))
    assert labels()[:, 1].tolist() == [1] * 30 + [0]


def test_the_newer_yes_in_a_group_wins(draw, review, label):
    draw("0.png", "red")
    page = review(*ONE_TOP)
    page.keyboard.type("yy")
    label(*ONE_TOP, *save(page))
    assert labels().tolist() == [[0, 1]]


def answer(page, file, attribute, button):
    card = page.locator("article").filter(has_text=file).filter(has_text=attribute)
    card.get_by_role("button", name=button, exact=True).click()


@pytest.fixture
def answered_once(draw, review, label):
    """A red and a blue crop. The red one is answered on the page, saved and taken in."""

    def answered_once(button):
        draw("0.png", "red"), draw("1.png", "blue")
        page = review(*RED_TOP)
        answer(page, "0.png", "red_top", button)
        label(*RED_TOP, *save(page))
        return page

    return answered_once


@pytest.mark.parametrize("reloads", [True, False], ids=["new page", "old tab"])
def test_a_withdrawn_answer_leaves_the_table_and_keeps_its_card(
    answered_once, review, label, reloads
):
    page = answered_once("No")
    assert labels().ravel().tolist() == [0, 0]
    if reloads:
        page.reload()
    answer(page, "0.png", "red_top", "No")
    page = review(*RED_TOP, *save(page))
    assert labels().ravel().tolist() == [1, 0]
    assert sorted(page.locator("[data-state=open] .file").all_inner_texts()) == ["0.png", "1.png"]


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ([("blue_top", "Yes")], ("blue_top", "Yes"), [1, 0]),
        ([("red_top", "Yes")], ("red_top", "No"), [0, 1]),
        ([("blue_top", "No"), ("red_top", "Yes")], ("red_top", "No"), [0, 1]),
    ],
)
def test_a_group_with_exactly_one_yes_follows_a_changed_answer(
    draw, review, label, first, then, expected
):
    draw("0.png", "red")
    page = review(*ONE_TOP)
    for click in first:
        answer(page, "0.png", *click)
    page = review(*ONE_TOP, *save(page))
    answer(page, "0.png", *then)
    label(*ONE_TOP, *save(page))
    assert labels().tolist() == [expected]


@pytest.mark.parametrize("reloads", [True, False], ids=["new page", "old tab"])
def test_the_newer_answer_wins_between_the_page_and_a_table(answered_once, review, label, reloads):
    page = answered_once("Yes")
    Path("mine.csv").write_text("image,red_top\ncrops/0.png,0")
    label(*RED_TOP, "--corrections", "mine.csv")
    if reloads:
        page.reload()
        assert page.locator("[data-state=rejected] .file").all_inner_texts() == ["0.png"]
    answer(page, "1.png", "red_top", "Yes")
    page = review(*RED_TOP, *save(page))
    assert labels().ravel().tolist() == [0, 1]

    answer(page, "0.png", "red_top", "Yes")
    done = label(*RED_TOP, *save(page), "--corrections", "mine.csv")
    assert labels().ravel().tolist() == [1, 1]
    assert "mine.csv: Answers that newer ones replace: 1." in done.stderr


def test_an_answer_follows_its_image_and_the_page_names_no_folder(draw, review, label, tmp_path):
    draw("=0.png", "red")
    page = review(*RED_TOP)
    assert tmp_path.name not in page.content()
    page.keyboard.press("n")
    Path("crops/=0.png").rename("crops/moved.png")
    draw("=0.png", "red")
    label(*RED_TOP, *save(page))
    assert labels().ravel().tolist() == [1, 0]
    assert '"\'=0.png"' in Path("downloads/corrections.csv").read_text("utf-8")


def test_deleting_the_remembered_answers_also_clears_the_page(draw, review):
    draw("0.png", "red")
    review(*RED_TOP).keyboard.press("n")
    Path("labels.csv").unlink(), Path("labels-review/corrections.json").unlink()
    assert review(*RED_TOP).locator("#progress").inner_text() == "0 yes · 0 no · 1 open"


def test_not_a_person_takes_a_crop_out_of_the_labels_until_it_is_withdrawn(draw, review, label):
    draw("0.png", "red"), draw("1.png", "red"), draw("2.png", "blue")
    page = review(*RED_TOP)
    answer(page, "0.png", "red_top", "Yes")
    answer(page, "0.png", "red_top", "Not a person")
    page.locator("article").filter(has_text="2.png").focus()
    page.keyboard.press("x")
    label(*RED_TOP, *save(page))
    assert_array_equal(labels(), [[np.nan, 0], [1, 1], [np.nan, 0]])

    page = review(*RED_TOP)
    for file in ("0.png", "2.png"):
        answer(page, file, "is_crop", "Not a person")
    label(*RED_TOP, *save(page))
    assert labels().tolist() == [[1], [1], [0]]


def test_pictures_that_are_no_person_leave_their_questions_to_others(draw, review):
    draw("doubtful.png", (125, 85, 85)), draw("0.png", "red"), draw("1.png", "blue")
    page = review(*RED_TOP, "--questions", 1)
    page.keyboard.press("x")
    page = review(*RED_TOP, "--questions", 1, *save(page))
    page.get_by_label("Kind").select_option(label="Questions")
    assert page.locator(".file").all_inner_texts() in (["0.png"], ["1.png"])
