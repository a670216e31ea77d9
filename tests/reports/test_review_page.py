import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from numpy import nan
from numpy.testing import assert_array_equal
from playwright.sync_api import expect
from rich.progress import Progress

from dropnet.data import read_data_set
from dropnet.reports.audit.listing import audit
from dropnet.runs.run_folder import write_run

COLOURS = ["top_red", "top_blue", "top_green", "top_pink"]


@pytest.fixture
def review(open_file):
    def review(run, limit=100):
        audit(run, run / "audit", [], limit, Progress(disable=True))
        return open_file(run / "audit/review.html")

    return review


@pytest.fixture
def saved(tmp_path):
    """Saves the page's table far from the images, and reads it as training does."""

    def saved(page):
        with page.expect_download() as started:
            page.get_by_role("button", name="Save table").click()
        path = tmp_path / "downloads" / started.value.suggested_filename
        started.value.save_as(path)
        return read_data_set(path)

    return saved


@pytest.fixture
def hats_and_bags(make_run):
    """Its suspects are, in order: 0 hat, 3 bag, 1 hat and 2 bag."""
    labels = [[1, 0], [0, nan], [1, 1], [0, 0]]
    return make_run(["hat", "bag"], labels, [[0.9, 0], [0.7, nan], [0, 0.6], [0, 0.8]])


@pytest.fixture
def colours(make_run):
    """The first crop is labelled red. Its suspects are, in order: blue, green and red."""
    labels, doubts = [[1, 0, 0, nan], [0, 0, 0, 1]], [[0.6, 0.9, 0.7, nan], [0, 0, 0, 0]]
    return make_run(COLOURS, labels, doubts, groups={"top": tuple(COLOURS)})[0]


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def states(page):
    return page.eval_on_selector_all("article", "all => all.map(card => card.dataset.state)")


def test_the_saved_table_holds_all_rows_and_only_accepted_changes(hats_and_bags, review, saved):
    folder, run, scored = hats_and_bags
    page = review(folder)
    for card, choice in enumerate(["Accept", "Accept", "Reject"]):
        page.locator("article").nth(card).get_by_role("button", name=choice).click()
    data = saved(page)
    assert_array_equal(data.train.labels, [[0, 0], [0, nan], [1, 1]])
    assert_array_equal(data.validation.labels, [[0, 1]])
    assert data.train.paths + data.validation.paths == scored.paths
    assert data.train.identities + data.validation.identities == ["p0", "p1", "p2", "p3"]
    assert (data.train.vocabulary, data.train.sources) == (run.vocabulary, run.provenance.data)


def test_keys_decide_and_a_reload_goes_on_at_the_first_open_change(hats_and_bags, review):
    page = review(hats_and_bags[0])
    press(page, "a r a z ArrowRight r Control+a")
    assert states(page) == ["accepted", "rejected", "open", "rejected"]
    page.reload()
    press(page, "a")
    assert states(page) == ["accepted", "rejected", "accepted", "rejected"]


def test_accept_all_spares_what_is_rejected_or_filtered_out(hats_and_bags, review):
    page = review(hats_and_bags[0])
    page.get_by_label("Attribute").select_option(label="bag (2)")
    press(page, "r")
    page.get_by_role("button", name="Accept all shown").click()
    page.get_by_label("Attribute").select_option(label="All attributes")
    assert states(page) == ["open", "rejected", "open", "accepted"]
    page.get_by_label("Change").select_option(label="no → yes")
    page.get_by_label("State").select_option(label="Open")
    assert page.locator(".file").all_inner_texts() == ["1.png"]


def test_a_long_list_is_capped_and_paged_and_outlasts_a_new_limit(make_run, review, saved):
    doubts = np.linspace(0.99, 0.6, 60).reshape(20, 3)
    folder, *_ = make_run(["hat", "bag", "coat"], np.ones((20, 3)), doubts)
    page = review(folder, limit=50)
    expect(page.locator("#scope")).to_contain_text("first 50 of 60")
    press(page, "Shift+A n")
    assert states(page) == ["open", "open"]
    assert saved(review(folder, limit=60)).train.labels.ravel().tolist() == [0] * 48 + [1] * 9


def test_letters_typed_in_a_filter_filter_and_decide_nothing(make_run, review):
    folder, *_ = make_run(["hat", "Age_old"], [[1, 1], [0, 0]], [[0.9, 0.8], [0, 0]])
    page = review(folder)
    page.get_by_label("Attribute").focus()
    press(page, "Shift+A g e")
    assert page.locator("h2").all_inner_texts() == ["Age_old"]
    page.get_by_label("Change").focus()
    press(page, "a r z")
    expect(page.locator("#progress")).to_have_text("0 accepted · 0 rejected · 2 open")
    press(page, "Escape a")
    assert states(page) == ["accepted"]


def test_a_held_key_decides_one_card(hats_and_bags, review):
    page = review(hats_and_bags[0])
    for _ in range(3):
        page.keyboard.down("a")
    assert states(page) == ["accepted", "open", "open", "open"]


@pytest.fixture
def long_page(make_run, review):
    doubts = np.linspace(0.99, 0.6, 120).reshape(40, 3)
    return review(make_run(["hat", "bag", "coat"], np.ones((40, 3)), doubts)[0], limit=120)


@pytest.mark.parametrize("scroll", ["PageDown", "wheel"])
def test_a_key_decides_no_card_that_is_out_of_view(long_page, scroll):
    page = long_page
    if scroll == "wheel":
        page.evaluate("scrollBy(0, 900)")
        press(page, "a")
        assert set(states(page)) == {"open"}
    else:
        press(page, "PageDown")
    expect(page.locator("article").first).not_to_be_in_viewport(ratio=0.3)
    expect(page.locator(".current")).to_be_in_viewport(ratio=1)
    selected = page.locator(".current").element_handle()
    press(page, "a")
    assert selected.get_attribute("data-state") == "accepted"
    assert states(page).count("accepted") == 1


@pytest.mark.parametrize("width", [360, 1280])
def test_a_second_tap_finds_the_button_where_it_was(long_page, width):
    page = long_page
    page.set_viewport_size({"width": width, "height": 740})

    def tap_twice(name):
        area = page.get_by_role("button", name=name).bounding_box()
        for _ in range(2):
            page.mouse.click(area["x"] + area["width"] / 2, area["y"] + area["height"] / 2)

    for card in (20, 30, 40):
        page.locator("article").nth(card).get_by_role("button", name="Accept").click()
    page.evaluate("scrollTo(0, 0)")
    tap_twice("Undo")
    tap_twice("Next page")
    expect(page.locator("#range")).to_have_text("97–120 of 120")  # noqa: RUF001
    expect(page.locator("#progress")).to_have_text("1 accepted · 0 rejected · 119 open")


def test_decisions_stay_when_the_page_is_made_again_with_a_lower_limit(make_run, review, saved):
    labels, doubts = [[1, 0], [0, nan], [1, 1], [0, 0]], [[0.9, 0], [0.7, nan], [0, 0.6], [0, 0.8]]
    files = ["0.png", 'a,"b".png', "2.png", "3.png"]
    folder, *_ = make_run(["hat", "bag"], labels, doubts, files=files)
    press(review(folder), "ArrowRight r a a")
    page = review(folder, limit=1)
    assert page.locator(".file").all_inner_texts() == files
    assert states(page) == ["open", "accepted", "accepted", "rejected"]
    data = saved(page)
    assert_array_equal(data.train.labels, [[1, 0], [1, nan], [1, 0]])
    assert_array_equal(data.validation.labels, [[0, 0]])


def test_a_card_from_an_earlier_page_still_rules_out_its_rivals(colours, review, saved):
    press(review(colours), "ArrowRight a")
    page = review(colours, limit=1)
    press(page, "Shift+A")
    assert saved(page).train.labels.tolist() == [[0, 0, 1, 0]]


def test_only_likely_errors_are_proposed_and_accepted_in_bulk(make_run, review, saved):
    scores = np.array([[0.1], [0.2], [0.3], [0.0]], np.float32)
    folder, *_ = make_run(["hat"], [[1], [1], [1], [0]], [[0.9], [0.4], [0.1], [0]], scores=scores)
    page = review(folder)
    assert page.locator(".file").all_inner_texts() == ["0.png"]
    page.get_by_label("Also labels that are probably right").check()
    assert page.locator(".note").all_inner_texts() == ["", *["probably right as it is"] * 2]
    page.get_by_role("button", name="Accept all shown").click()
    press(page, "Shift+A")
    assert states(page) == ["accepted", "open", "open"]
    page.locator("article").nth(1).get_by_role("button", name="Accept").click()
    assert saved(page).train.labels.tolist() == [[0], [0], [1]]


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ("a", [0, 1, 0, 0]),
        ("a a", [0, 0, 1, 0]),
        ("a a z", [0, 1, 0, 0]),
        ("Shift+A", [0, 1, 0, 0]),
        ("a r r", [1, 0, 0, nan]),
        ("ArrowRight ArrowRight r Shift+A", [1, 0, 0, nan]),
        ("r r a", [0, 0, 0, nan]),
    ],
)
def test_an_exclusive_group_keeps_at_most_one_yes(colours, review, saved, keys, labels):
    page = review(colours)
    assert page.locator(".note").all_inner_texts() == ["instead of top_red"] * 2 + [""]
    press(page, keys)
    crops = saved(page).train
    assert_array_equal(crops.labels, [labels])
    assert crops.vocabulary.groups == {"top": tuple(COLOURS)}


def test_rejections_change_nothing_even_in_a_group_with_two_yeses(make_run, review, saved):
    names = COLOURS[:2]
    made = make_run(names, [[1, 1], [1, 0]], [[0.9, 0.8], [0, 0]], groups={"top": tuple(names)})
    page = review(made[0])
    press(page, "r r")
    assert saved(page).train.labels.tolist() == [[1, 1]]


def test_decisions_do_not_carry_over_to_other_labels(make_run, review, tmp_path):
    folder, *_ = make_run(["hat"], [[1], [0]], [[0.9], [0]])
    press(review(folder), "a")
    (folder / "audit/suspects.csv").unlink()
    make_run(["hat"], [[0], [0]], [[0.9], [0]])
    assert states(review(folder)) == ["open"]


def test_two_tabs_share_their_decisions(hats_and_bags, review):
    first, second = review(hats_and_bags[0]), review(hats_and_bags[0])
    press(first, "a")
    press(second, "ArrowRight r")
    for page in (first, second):
        expect(page.locator("#progress")).to_have_text("1 accepted · 1 rejected · 2 open")


def test_without_storage_the_page_says_so_and_still_saves(hats_and_bags, review, saved):
    page = review(hats_and_bags[0])
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    press(page, "a")
    expect(page.get_by_role("status")).to_contain_text("does not keep your decisions")
    assert saved(page).train.labels[0].tolist() == [0, 0]


def test_names_stay_text_in_the_page_and_in_the_table(make_run, review, saved):
    names = ["</script><img src=x>", '=SUM(1,"2")', "帽子"]
    folder, _, scored = make_run(
        names,
        [[1, 0, 1], [1, 0, 0]],
        [[0.9, 0.8, 0.7], [0, 0, 0]],
        files=["a,b &amp; é.png", "=c.png"],
        identities=['=Doe, "J"', "<b>"],
    )
    page = review(folder)
    assert page.locator("h2").all_inner_texts() == names
    assert page.locator(".file").first.inner_text() == "a,b &amp; é.png"
    press(page, "a a")
    crops = saved(page).train
    assert crops.vocabulary.attributes == tuple(names)
    assert (crops.paths, crops.identities) == (scored.paths[:1], ['=Doe, "J"'])
    assert crops.labels.tolist() == [[0, 1, 1]]


def test_a_run_without_suspects_has_a_page_that_says_so(make_run, review):
    page = review(make_run(["hat"], [[1], [0]], [[0.1], [0.1]])[0])
    press(page, "a Shift+A z n ArrowDown")
    expect(page.locator("#scope")).to_contain_text("nothing to review")


def test_the_saved_table_keeps_the_test_part_and_unused_columns(make_run, review, saved, tmp_path):
    folder, run, scored = make_run(["hat"], [[1], [0], [1]], [[0.9], [0], [0]])
    test_crop = shutil.copy(scored.paths[0], tmp_path / "data/crops/test.png")
    table = tmp_path / "data/labels.csv"
    table.write_text(
        "image,person_id,split,hat,bag,camera,note:seen\n"
        'crops/0.png,p0,train,1,1,north,"Mon, 9:00"\ncrops/1.png,p1,train,0,0,south,=1+1\n'
        "crops/2.png,p2,train,1,,north,Wed\ncrops/test.png,p3,test,0,1,east,Thu\n"
    )
    write_run(folder, replace(run, data_paths=(str(table),)))
    page = review(folder)
    page.locator("article").get_by_role("button", name="Accept").click()
    data = saved(page)
    assert_array_equal(data.train.labels_for(["hat", "bag"]), [[0, 1], [0, 0]])
    assert_array_equal(data.validation.labels_for(["hat", "bag"]), [[1, nan]])
    assert (data.test.paths, data.test.identities) == ([test_crop], ["p3"])
    assert_array_equal(data.test.labels_for(["hat", "bag"]), [[0, 1]])
    assert [*data.unused["camera"].values()] == ["north", "south", "north", "east"]
    assert data.unused["note:seen"][scored.paths[0]] == "Mon, 9:00"


def test_a_network_that_learned_nothing_calls_no_label_right(make_run, review):
    labels = np.arange(40)[:, None] % 2
    scores = np.linspace(0.6, 0.9, 40)[:, None]
    folder, *_ = make_run(["hat"], labels, np.full((40, 1), 0.01), scores=scores)
    page = review(folder)
    assert page.locator("article").count() == 20
    text = page.locator("body").inner_text()
    assert "too early to tell" in text and "probably right" not in text
