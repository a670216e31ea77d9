import json
import os
import subprocess

import pytest
from playwright.sync_api import expect
from support import PEOPLE

from dropnet.spec import MARK_MEANINGS

expect.set_options(timeout=20_000)

CROP = PEOPLE[0].read_bytes()
KEY = "a-key-for-these-tests"
MARKUP = '<img src=x onerror=alert(1)> it\'s $(touch made) & "é" 100%'


@pytest.fixture
def visit(chromium):
    """Opens a page, and fails the test if it raises an error or asks another origin."""
    context = chromium.new_context(permissions=["clipboard-read"])
    faults = []

    def visit(service, path="/"):
        page = context.new_page()
        own = (service.url, "blob:", "data:")
        page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(service.url + path)
        return page

    yield visit
    context.close()
    assert faults == []


def hand_over(page, how, name, content=CROP):
    expect(page.locator("#drop-zone")).to_be_visible()
    page.evaluate(
        """([how, name, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name));
            document.dispatchEvent(how === "drop"
                ? new DragEvent(how, {dataTransfer: data})
                : new ClipboardEvent(how, {clipboardData: data}));
        }""",
        [how, name, list(content)],
    )


def run_copied_line(page, folder):
    page.get_by_role("button", name="Copy").click()
    line = page.evaluate("navigator.clipboard.readText()")
    variables = os.environ | {"DROPNET_API_KEY": KEY, "no_proxy": "*"}
    done = subprocess.run(["sh", "-c", line], cwd=folder, env=variables, capture_output=True)
    return json.loads(done.stdout)["results"][0]


@pytest.mark.parametrize("how", ["drop", "paste"])
def test_an_image_shows_each_score_against_its_threshold(visit, service, tagger, how):
    page = visit(service)
    hand_over(page, how, "a.jpg")
    (expected,) = tagger.tag([CROP])
    expect(page.locator("#scores")).to_be_visible()
    expect(page.locator("#tags li")).to_have_text(expected.tags)
    names, scores, thresholds = (
        page.locator(f".attribute .{part}").all_inner_texts()
        for part in ("name", "score", "threshold")
    )
    shown_scores = dict(zip(names, map(float, scores), strict=True))
    shown_thresholds = {n: float(t.split()[1]) for n, t in zip(names, thresholds, strict=True)}
    assert shown_scores == pytest.approx(expected.scores, abs=0.0051)
    assert shown_thresholds == pytest.approx(tagger.rule.thresholds, abs=0.0051)


@pytest.mark.parametrize(("thresholds", "ages"), [("f1", 1), ("balanced", 4)])
def test_moved_thresholds_give_the_tags_that_the_curl_line_gives(visit, service, thresholds, ages):
    page = visit(service)
    page.get_by_label("Thresholds").select_option(thresholds)
    page.get_by_role("button", name="Examples").click()
    for name in ("hat", "age_young", "age_teenager", "age_adult", "age_old"):
        page.get_by_label(f"Threshold of {name}", exact=True).fill("0")
    tags = page.locator("#tags li").all_inner_texts()
    assert "hat" in tags and sum(tag.startswith("age_") for tag in tags) == ages
    assert run_copied_line(page, PEOPLE[0].parent)["tags"] == tags


def test_names_stay_text_in_the_page_and_in_the_curl_line(visit, start, model_copy, tmp_path):
    spec = model_copy / "spec.json"
    spec.write_text(spec.read_text().replace('"hat"', json.dumps(MARKUP)))
    service = start(models=(str(model_copy.rename(tmp_path / MARKUP)),), api_key=KEY)
    (tmp_path / f"{MARKUP}.jpg").write_bytes(CROP)

    page = visit(service)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    hand_over(page, "drop", f"{MARKUP}.jpg")
    page.get_by_label(f"Threshold of {MARKUP}").fill("0")

    expect(page.locator("#name")).to_have_text(f"{MARKUP}.jpg")
    assert MARKUP in page.locator("#tags li").all_inner_texts()
    assert page.locator("img").count() == 2  # The thumbnail and the picture.
    assert KEY not in page.content()
    assert MARKUP in run_copied_line(page, tmp_path)["tags"]
    assert not (tmp_path / "made").exists()


def test_marks_stand_beside_their_attributes_and_tags(visit, start, model_copy):
    spec = json.loads((model_copy / "spec.json").read_text().replace('"bag"', '"constructor"'))
    marks = {"hat": ["unreliable"]}
    (model_copy / "spec.json").write_text(json.dumps(spec | {"marks": marks}))
    service = start(models=(str(model_copy),))
    assert service.get("/v1/models").json()["models"][0]["marks"] == marks

    page = visit(service)
    hand_over(page, "drop", "a.jpg")
    page.get_by_label("Threshold of hat", exact=True).fill("0")
    expect(page.locator(".attribute:has(.mark) .title > *")).to_have_text(["hat", "unreliable"])
    tag = page.locator("#tags").get_by_text("hat", exact=True)
    assert tag.evaluate("tag => getComputedStyle(tag, '::after').content") == '"unreliable"'
    legend = page.locator("#marks li:visible")
    expect(legend).to_have_text([f"unreliable: {MARK_MEANINGS['unreliable']}."])


def test_a_bad_file_shows_its_cause_and_another_model_tags_again(visit, service):
    page = visit(service)
    hand_over(page, "drop", "good.jpg")
    hand_over(page, "drop", "notes.txt", b"words")
    expect(page.get_by_role("status")).to_contain_text("not a whole image")
    page.get_by_label("Model").select_option("face")
    page.get_by_role("button", name="good.jpg").click()
    expect(page.get_by_label("Threshold of eyeglasses")).to_be_visible()


def test_it_fits_a_phone(visit, service):
    page = visit(service)
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_role("button", name="Examples").click()
    hand_over(page, "drop", "long" * 50)
    expect(page.locator("#scores")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_reference_works_offline(visit, service):
    expect(visit(service, "/docs").get_by_text("List the models")).to_be_visible()
