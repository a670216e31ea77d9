import io
import json
import os
import re
import subprocess

import psutil
import pytest
from PIL import Image, ImageDraw
from pillow_heif import from_pillow
from playwright.sync_api import expect
from support import PEOPLE, changed

from dropnet.model.spec import MARK_MEANINGS

pytestmark = pytest.mark.slow

expect.set_options(timeout=20_000)

CROP = PEOPLE[0].read_bytes()
KEY = "a-key-for-these-tests"
MARKUP = '<img src=x onerror=alert(1)> it\'s $(touch made) & "é" 100%'


@pytest.fixture
def visit(chromium):
    """Opens a page, and fails the test if it raises an error or asks another origin."""
    context = chromium.new_context(permissions=["clipboard-read"], has_touch=True)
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


def picture(size, colour, kind="PNG", red_squares=()):
    image, encoded = Image.new("RGB", size, colour), io.BytesIO()
    pen = ImageDraw.Draw(image)
    pen.ellipse([size[0] * 0.3, 0, size[0] * 0.7, size[1] * 0.2], "gray")  # so that it is not blank
    for x, y in red_squares:
        pen.rectangle([x, y, x + 31, y + 31], "red")
    if kind == "HEIF":
        from_pillow(image).save(encoded)
    else:
        image.save(encoded, kind)
    return encoded.getvalue()


PHOTO = picture((256, 256), (90, 90, 90), red_squares=[(32, 96), (192, 128)])


def swipe(page, x, y, right, down, hook=0):
    """A finger's stroke, as touch events that go through the browser's own gesture handling.

    It first goes `hook` pixels to the right.
    """
    session = page.context.new_cdp_session(page)
    points = [(x + sideways, y) for sideways in range(0, hook, 8)]
    points += [(x + hook + right * step / 10, y + down * step / 10) for step in range(11)]
    for step, (x, y) in enumerate(points):
        kind = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def point_in(locator, across=0.5, down=0.5):
    locator.scroll_into_view_if_needed()
    area = locator.bounding_box()
    return area["x"] + across * area["width"], area["y"] + down * area["height"]


def row_of(page, name):
    return page.locator(".attribute").filter(has=page.get_by_text(name, exact=True))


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
    assert names == list(tagger.pipeline.rule.shown)
    shown_scores = dict(zip(names, map(float, scores), strict=True))
    shown_thresholds = {n: float(t.split()[1]) for n, t in zip(names, thresholds, strict=True)}
    assert shown_scores == pytest.approx({n: expected.scores[n] for n in names}, abs=0.0051)
    assert shown_thresholds == pytest.approx(
        {n: tagger.pipeline.rule.thresholds[n] for n in names}, abs=0.0051
    )


@pytest.mark.parametrize(("thresholds", "ages"), [("f1", 1), ("balanced", 4)])
def test_moved_thresholds_give_the_tags_that_an_examples_curl_line_gives_in_any_folder(
    visit, service, tmp_path, thresholds, ages
):
    page = visit(service)
    page.get_by_label("Thresholds").select_option(thresholds)
    page.get_by_role("button", name="Examples").click()
    page.get_by_label("All tags").check()
    for name in ("hat", "age_young", "age_teenager", "age_adult", "age_old"):
        page.get_by_label(f"Threshold of {name}", exact=True).fill("0")
    tags = page.locator("#tags li").all_inner_texts()
    assert "hat" in tags and sum(tag.startswith("age_") for tag in tags) == ages
    assert run_copied_line(page, tmp_path)["tags"] == tags


def test_names_stay_text_in_the_page_and_in_the_curl_line(visit, start, model_copy, tmp_path):
    spec = model_copy / "spec.json"
    spec.write_text(spec.read_text().replace('"hat"', json.dumps(MARKUP)))
    service = start(models=(str(model_copy.rename(tmp_path / MARKUP)),), api_keys=(KEY,))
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
    expect(page.locator("#curl-note")).to_contain_text(f"in the folder that holds {MARKUP}.jpg")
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
    assert page.locator("#detail img:visible").count() == 0
    page.get_by_label("Model").select_option("face")
    page.get_by_role("button", name="good.jpg").click()
    expect(page.get_by_label("Threshold of is_crop")).to_be_visible()


def test_it_follows_the_records_rule_for_hidden_attributes_and_for_is_crop(visit, start, tmp_path):
    service, red = start(models=("red",)), picture((40, 80), "red")
    (tmp_path / "a.png").write_bytes(red)
    page = visit(service)
    hand_over(page, "drop", "a.png", red)
    expect(page.locator(".attribute")).to_have_count(55)
    page.get_by_label("All tags (5 more").check()
    for name in ("odd", "age_old"):
        page.get_by_label(f"Threshold of {name}", exact=True).fill("0")
    everything = page.locator("#tags li").all_inner_texts()
    assert "odd" in everything and "is_crop" not in everything
    assert run_copied_line(page, tmp_path)["tags"] == everything
    expect(page.locator("#marks li:visible")).to_have_text(
        [f"{mark}: {MARK_MEANINGS[mark]}." for mark in ("subjective", "unusable")]
    )
    page.get_by_label("All tags").uncheck()
    usual = [tag for tag in everything if tag != "odd" and not tag.startswith("age_")]
    expect(page.locator("#tags li")).to_have_text(usual)
    assert run_copied_line(page, tmp_path)["tags"] == usual

    (tmp_path / "b.png").write_bytes(PHOTO)
    hand_over(page, "drop", "b.png", PHOTO)
    expect(page.get_by_role("status")).to_have_text("It does not look like one person.")
    assert (
        page.locator("#tags li").all_inner_texts() == run_copied_line(page, tmp_path)["tags"] == []
    )
    page.get_by_label("Threshold of is_crop").fill("0")
    assert (
        page.locator("#tags li").all_inner_texts() == run_copied_line(page, tmp_path)["tags"] != []
    )


def test_a_whole_photo_shows_its_people_boxed(visit, start, yolox, tmp_path):
    service = start(models=("red",), detectors=[yolox])
    records = service.predict("red", content=PHOTO, params="detect=true").json()["results"]
    (tmp_path / "street.png").write_bytes(PHOTO)
    page = visit(service)
    hand_over(page, "drop", "street.png", PHOTO)
    expect(page.locator("#boxes button")).to_have_count(2)
    photo = page.locator("#picture").bounding_box()
    for number, record in enumerate(records, 1):
        box = page.get_by_role("button", name=f"Box {number}")
        area, scale = box.bounding_box(), 256 / photo["width"]
        x, y = (area["x"] - photo["x"]) * scale, (area["y"] - photo["y"]) * scale
        corners = [x, y, x + area["width"] * scale, y + area["height"] * scale]
        assert corners == pytest.approx(record["box"], abs=1)
    page.get_by_role("button", name="Box 2").click()
    expect(page.locator("#box-number")).to_contain_text("Box 2 of 2")
    expect(page.locator("#tags li")).to_have_text(records[1]["tags"])
    assert run_copied_line(page, tmp_path)["box"] == records[0]["box"]


@pytest.mark.parametrize("by", ["mouse", "touch"])
def test_without_a_detector_the_advice_for_a_photo_can_be_followed_on_the_page(
    visit, start, tmp_path, by
):
    (tmp_path / "street.png").write_bytes(PHOTO)
    page = visit(start(models=("red",)))
    hand_over(page, "drop", "street.png", PHOTO)
    expect(page.locator("#advice")).to_contain_text("Draw a box")
    page.get_by_role("button", name="Draw a box").click()
    x, y = point_in(page.locator("#picture"), 24 / 256, 80 / 256)
    far_x, far_y = point_in(page.locator("#picture"), 72 / 256, 144 / 256)
    if by == "touch":
        swipe(page, x, y, far_x - x, far_y - y)
    else:
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(far_x, far_y)
        page.mouse.up()
    expect(page.locator("#boxes button")).to_have_count(1)
    record = run_copied_line(page, tmp_path)
    assert record["box"] == pytest.approx([24, 80, 72, 144], abs=1)
    assert page.locator("#tags li").all_inner_texts() == record["tags"] != []


@pytest.mark.parametrize("model", ["red", "pedestrian"], ids=["withheld", "tagged"])
def test_a_face_under_a_model_of_people_brings_a_hint_to_switch(visit, start, model):
    page = visit(start(models=(model, "face")))
    hand_over(page, "drop", "person.png", picture((40, 80), "red"))
    expect(page.locator("#scores")).to_be_visible()
    expect(page.get_by_role("button", name="Switch to")).to_be_hidden()
    hand_over(page, "drop", "face.png", picture((60, 60), "blue"))
    expect(page.locator("#advice")).to_contain_text("This may be a face")
    page.get_by_role("button", name="Switch to face").click()
    expect(page.get_by_label("Model")).to_have_value("face")
    expect(page.locator("#tags li").first).to_be_visible()
    expect(page.locator("#advice")).to_be_hidden()


@pytest.mark.parametrize("start_on", ["bar", "marker"])
def test_a_touch_that_starts_on_a_score_scrolls_and_only_a_sideways_one_drags(
    visit, start, start_on
):
    page = visit(start(models=("red",)))
    page.set_viewport_size({"width": 360, "height": 740})
    hand_over(page, "drop", "a.png", picture((40, 80), "red"))
    track, slider = (row_of(page, "attribute_5").locator(part) for part in (".track", "input"))
    across = 0.5 if start_on == "marker" else 0.1
    x, y = point_in(track, across)
    before = page.evaluate("scrollY")
    page.touchscreen.tap(x, y)
    swipe(page, x, y, 15, -200)
    page.wait_for_function(f"() => scrollY > {before} + 100")
    expect(slider).to_have_value("0.5")
    expect(page.locator(".moved")).to_have_count(0)

    page.wait_for_timeout(1000)  # The page goes on scrolling for a moment.
    x, y = point_in(track, across)
    swipe(page, x, y, point_in(track, 0.9)[0] - x, 0)
    expect(slider).to_have_value("0.9")
    page.mouse.click(*point_in(track, 0.25))
    page.keyboard.press("ArrowRight")
    assert float(slider.input_value()) == pytest.approx(0.26, abs=0.011)


def test_a_scroll_that_starts_with_a_hook_sideways_moves_no_threshold(visit, start):
    page = visit(start(models=("red",)))
    page.set_viewport_size({"width": 360, "height": 740})
    hand_over(page, "drop", "a.png", picture((40, 80), "red"))
    page.get_by_label("Threshold of attribute_6").fill("0.7")
    for name, threshold in {"attribute_5": "0.5", "attribute_6": "0.7"}.items():
        x, y = point_in(row_of(page, name).locator(".track"), 0.1)
        before = page.evaluate("scrollY")
        swipe(page, x, y, 0, -min(y, 200), hook=40)
        page.wait_for_function(f"() => scrollY > {before} + 50")
        expect(row_of(page, name).locator("input")).to_have_value(threshold)
        page.evaluate("scrollTo(0, 0)")
    expect(page.locator(".moved .name")).to_have_text(["attribute_6"])


def test_a_box_can_be_drawn_with_the_keyboard_alone(visit, start, tmp_path):
    (tmp_path / "street.png").write_bytes(photo := picture((200, 100), "red"))
    page = visit(start(models=("red",)))
    hand_over(page, "drop", "street.png", photo)
    expect(page.locator("#scores")).to_be_visible()
    page.get_by_role("button", name="Draw a box").press("Enter")
    page.keyboard.press("Escape")
    expect(page.locator("#outline")).to_be_hidden()
    for key in ["Enter", "ArrowLeft", "ArrowLeft", "ArrowUp", "Shift+ArrowRight", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#boxes button")).to_have_count(1)
    assert run_copied_line(page, tmp_path)["box"] == [72, 18, 116, 78]


@pytest.mark.parametrize("size", [(256, 256), (170, 256), (128, 256)])
def test_a_small_photo_of_several_people_that_passes_for_a_crop_gets_boxes(
    visit, start, yolox, size
):
    photo = picture(size, (150, 90, 90), red_squares=[(0, 96), (96, 128)])
    service = start(models=("red",), detectors=[yolox])
    assert "vector" in service.predict("red", content=photo).json()["results"][0]
    page = visit(service)
    hand_over(page, "drop", "a.png", photo)
    expect(page.locator("#boxes button")).to_have_count(2)
    page.get_by_role("button", name="Remove the boxes").click()
    expect(page.locator("#box-number")).to_contain_text("whole picture is tagged as one person")
    page.get_by_role("button", name="Find people").click()
    expect(page.locator("#boxes button")).to_have_count(2)


@pytest.mark.parametrize("size", [(256, 256), (170, 256)])
def test_the_advice_for_a_small_photo_ends_when_the_service_gets_a_detector(
    visit, start, yolox, size
):
    photo = picture(size, (150, 90, 90), red_squares=[(0, 96), (96, 128)])
    service = start(models=("red",))
    page = visit(service)
    hand_over(page, "drop", "a.png", photo)
    expect(page.locator("#advice")).to_contain_text("--detect")
    service.server.should_exit = True
    service.wait_for(lambda: not service.thread.is_alive())
    start(models=("red",), detectors=[yolox], port=service.port)
    expect(page.locator("#boxes button")).to_have_count(2)
    expect(page.locator("#advice")).to_be_hidden()


def drop_from_disk(page, *paths):
    expect(page.locator("#drop-zone")).to_be_visible()
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 200, "data": data})


def test_a_dropped_folder_gives_its_images_and_a_lost_file_fails_alone(visit, service, tmp_path):
    (tmp_path / "crops/more").mkdir(parents=True)
    for name in ("crops/a.jpg", "crops/more/B.JPG", "crops/._a.jpg", "crops/notes.txt", "c.jpg"):
        (tmp_path / name).write_bytes(CROP)
    page = visit(service)
    drop_from_disk(page, tmp_path / "crops", tmp_path / "c.jpg")
    expect(page.locator("#images b")).to_have_text(["crops/a.jpg", "crops/more/B.JPG", "c.jpg"])
    expect(page.get_by_text("Tagging…")).to_have_count(0)
    expect(page.locator("#images .problem")).to_have_count(0)

    (tmp_path / "crops/a.jpg").unlink()
    page.get_by_label("Model").select_option("face")
    expect(page.get_by_text("Tagging…")).to_have_count(0)
    expect(page.locator("#images .problem")).to_have_text([re.compile("cannot read this file")])


def test_a_folder_with_no_images_or_too_many_says_so(visit, service, tmp_path):
    page = visit(service)
    drop_from_disk(page, tmp_path)
    expect(page.get_by_role("alert")).to_have_text("That folder holds no images.")
    for number in range(1001):
        (tmp_path / f"{number}.jpg").touch()
    drop_from_disk(page, tmp_path)
    expect(page.get_by_role("alert")).to_contain_text("takes 1,000 images")


def test_a_file_past_the_services_limit_fails_alone(visit, start, tmp_path):
    (tmp_path / "a.png").write_bytes(bytes(20 * 2**20))
    (tmp_path / "b.jpg").write_bytes(CROP)
    page = visit(start(max_bytes=2**20))
    drop_from_disk(page, tmp_path / "a.png", tmp_path / "b.jpg")
    expect(page.locator("#images .problem")).to_have_text([re.compile("may hold 1,048,576 bytes")])
    expect(page.locator("#images .quiet")).to_have_text([re.compile("^(?!Tagging)")])


def test_each_model_keeps_its_moved_thresholds_also_under_a_new_key(visit, start):
    page = visit(start(models=("red", "face"), api_keys=(KEY,)))
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    hand_over(page, "drop", "a.png", picture((40, 80), "red"))
    hat = page.get_by_label("Threshold of hat")
    hat.fill("0.2")
    page.get_by_label("Model").select_option("face")
    expect(page.locator("#scores")).to_be_visible()
    expect(hat).to_have_value("0.5")

    refusal = {"error": {"code": "invalid_api_key", "message": "The key was rotated."}}
    page.route("**/predict*", lambda route: route.fulfill(status=401, json=refusal), times=1)
    page.get_by_label("Model").select_option("red")
    page.get_by_role("button", name="Use this key").click()
    expect(page.locator("#scores")).to_be_visible()
    expect(hat).to_have_value("0.2")


@pytest.mark.parametrize("kind", ["WEBP", "PNG", "JPEG"])
def test_a_turned_picture_is_shown_upright(visit, service, kind):
    stored, turned, file = Image.new("RGB", (128, 64)), Image.Exif(), io.BytesIO()
    stored.paste("red", (0, 0, 64, 32))  # Upright, this is the upper right quarter.
    turned[0x0112] = 6
    stored.save(file, kind, exif=turned)
    page = visit(service)
    hand_over(page, "drop", "a.jpg", file.getvalue())
    expect(page.locator("#picture")).to_have_js_property("naturalHeight", 128)
    with Image.open(io.BytesIO(page.locator("#picture").screenshot())) as shown:
        assert shown.getpixel((shown.width * 3 // 4, shown.height // 4))[0] > 200


@pytest.mark.parametrize("width", [360, 1240])
def test_a_grey_crops_colours_are_unknown_and_never_tags(visit, start, model_copy, tmp_path, width):
    Image.open(PEOPLE[0]).convert("L").save(tmp_path / "night.jpg")
    grey, colours = (tmp_path / "night.jpg").read_bytes(), ["upper_black", "upper_red"]
    changed(model_copy, format_version=2, needs_colour=colours)
    page = visit(start(models=(model_copy,)))
    page.set_viewport_size({"width": width, "height": 740})
    hand_over(page, "drop", "night.jpg", grey)
    for name in ("hat", "upper_red"):
        page.get_by_label(f"Threshold of {name}", exact=True).fill("0")
    unknown = page.locator(".attribute").filter(has=page.get_by_text("unknown", exact=True))
    expect(unknown.locator(".name")).to_have_text(colours)
    expect(page.locator("#unknown")).to_be_visible()
    tags = page.locator("#tags li").all_inner_texts()
    assert "hat" in tags and not {*tags} & {*colours}
    assert run_copied_line(page, tmp_path)["tags"] == tags
    known, red = (row_of(page, n).locator(".track").bounding_box() for n in ("hat", "upper_red"))
    assert red["width"] == pytest.approx(known["width"], abs=2)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


FAILURES = {
    "a proxy's page": (
        lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
        "HTTP 502",
    ),
    "a proxy's JSON": (lambda route: route.fulfill(status=502, json={"message": "no"}), "HTTP 502"),
    "a dropped connection": (lambda route: route.abort(), "cannot be reached"),
    "no answer": (lambda route: None, "took too long"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_request_gets_a_plain_message_and_one_click_tries_all_again(
    visit, service, failure
):
    handler, message = FAILURES[failure]
    page = visit(service)
    page.clock.install()
    page.route("**/predict*", handler)
    with page.expect_request("**/predict*"):
        page.get_by_role("button", name="Examples").click()
    if failure == "no answer":
        page.clock.fast_forward(21_000)
    expect(page.get_by_role("status")).to_contain_text(message)
    expect(page.locator("#images .problem")).to_have_count(len(PEOPLE))
    page.unroute_all(behavior="ignoreErrors")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#scores")).to_be_visible()
    expect(page.get_by_text("Tagging…")).to_have_count(0)
    expect(page.locator("#images .problem")).to_have_count(0)


def test_a_service_that_is_killed_in_a_request_is_reported(visit, start_command, folders):
    service = start_command("-m", folders / "pedestrian")
    page = visit(service)
    expect(page.locator("#drop-zone")).to_be_visible()
    page.wait_for_load_state("networkidle")
    psutil.Process(service.process.pid).suspend()
    with page.expect_request("**/predict*"):
        hand_over(page, "drop", "a.jpg")
    service.process.kill()
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    page.get_by_role("button", name="Examples").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


@pytest.mark.parametrize("kind", ["HEIF", "TIFF"])
def test_a_format_that_browsers_cannot_show_gets_a_thumbnail(visit, service, kind):
    page = visit(service)
    hand_over(page, "drop", "a", picture((64, 128), "red", kind))
    expect(page.locator("#scores")).to_be_visible()
    for image in ("#picture", "#images img"):
        expect(page.locator(image)).to_be_visible()
        expect(page.locator(image)).to_have_js_property("naturalHeight", 128)


@pytest.mark.parametrize(("distance", "sign"), [(0.00001, "<"), (0.002, "<"), (-0.00001, "≥")])
def test_a_threshold_next_to_its_score_has_figures_that_differ(
    visit, start, model_copy, tagger, distance, sign
):
    spec = json.loads((model_copy / "spec.json").read_text())
    scores = tagger.tag([CROP])[0].scores
    name = min(tagger.pipeline.rule.shown, key=lambda name: abs(scores[name] - 0.5))
    spec["thresholds"]["f1"][name] = round(scores[name] + distance, 5)
    (model_copy / "spec.json").write_text(json.dumps(spec))
    page = visit(start(models=(model_copy,)))
    hand_over(page, "drop", "a.jpg")
    expect(page.locator("#scores")).to_be_visible()
    score, shown_sign, threshold = row_of(page, name).locator(".figures").inner_text().split()
    assert (shown_sign, float(score) < float(threshold)) == (sign, sign == "<")
    assert score != threshold


@pytest.mark.parametrize("width", [360, 1240])
def test_sixty_attributes_fit_a_phone_and_a_desktop(visit, start, width):
    page = visit(start(models=("red",)))
    page.set_viewport_size({"width": width, "height": 740})
    page.get_by_role("button", name="Examples").click()
    expect(page.locator("#scores")).to_be_visible()
    hand_over(page, "drop", "long" * 50, PHOTO)
    page.get_by_label("All tags").check()
    expect(page.locator(".attribute:visible")).to_have_count(60)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#attributes").bounding_box()["height"] < (2400 if width == 360 else 1100)


def test_the_reference_works_offline(visit, service):
    expect(visit(service, "/docs").get_by_text("List the models")).to_be_visible()
