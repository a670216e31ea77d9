import io
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from dropnet import record_crops
from dropnet.errors import ImageError
from dropnet.record_crops import crops_of
from dropnet.results import Result, Track
from dropnet.scenes import video
from dropnet.search import gallery


@pytest.fixture
def open_gallery(chromium):
    """Opens a page, and fails the test if its script fails or it asks for more than local files."""
    faults = []
    with chromium.new_context(offline=True) as context:
        context.on("weberror", lambda raised: faults.append(raised.error))
        context.on("request", lambda asked: asked.url[:5] == "file:" or faults.append(asked.url))

        def open_gallery(path):
            page = context.new_page()
            page.set_default_timeout(10_000)
            page.goto(Path(path).absolute().as_uri())
            return page

        yield open_gallery
    assert faults == []


def sources(page):
    return page.locator("article .source").all_text_contents()


def chip(page, name, wanted=True):
    return page.locator(f"[value={name}][data-wanted={str(wanted).lower()}]")


def box_in_pixels(page, width):
    """Where the viewer draws the box, in a picture of that width."""
    box, picture = (page.locator(s).bounding_box() for s in ("#box", "#stage img, #stage video"))
    x, y = box["x"] - picture["x"], box["y"] - picture["y"]
    corners = (x, y, x + box["width"], y + box["height"])
    return [round(corner * width / picture["width"]) for corner in corners]


def colour_shown(page):
    """In the upper right quarter of the viewer's picture."""
    with Image.open(io.BytesIO(page.locator("#stage figure").screenshot())) as picture:
        return picture.getpixel((picture.width * 3 // 4, picture.height // 4))[:3]


def frame_shown(page):
    return round(colour_shown(page)[1] / 10)


def write_video(path, codec, start=0, **options):
    """20 frames at 10 a second. Frame number n has the grey level 10 n."""
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 10, options, width=32, height=32)
        for number in range(1, 21):
            pixels = np.full((32, 32, 3), 10 * number, np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = 10 * start + number - 1
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def test_filters_narrow_and_reorder_the_matches(street, write_results, find, open_gallery):
    assert find(write_results("r.csv", street), "upper_red", "-o", "g.html").returncode == 0
    page = open_gallery("g.html")
    assert sources(page) == ["b.png", "e.png", "d.png", "a.png", "c.png"]
    chips = page.locator("[data-wanted=true]").all_inner_texts()
    assert chips == ["upper_red 5", "hat 1", "backpack 4"]
    place = chip(page, "backpack").bounding_box()
    chip(page, "backpack").click()
    chip(page, "hat", wanted=False).click()
    assert sources(page) == ["c.png", "a.png", "d.png"]
    assert chip(page, "backpack").bounding_box() == place
    assert page.locator(".score").all_inner_texts() == ["0.58", "0.49", "0.45"]
    page.fill("#source", "A.P")
    assert (sources(page), page.inner_text("#shown")) == (["a.png"], "1 of 5")
    page.click("#reset")
    assert len(sources(page)) == 5


def test_a_click_on_a_chip_keeps_its_matches_and_never_inverts(
    street, write_results, find, open_gallery
):
    find(write_results("r.csv", street), "backpack or upper_red", "--not", "hat", "-o", "g.html")
    page = open_gallery("g.html")
    every, scores = sources(page), page.locator(".score").all_inner_texts()
    assert sorted(every) == ["a.png", "c.png", "d.png", "e.png"]
    assert chip(page, "hat", wanted=False).inner_text() == "not hat 4"
    for clicked in (chip(page, "upper_red"), chip(page, "hat", wanted=False)) * 2:
        clicked.click()
        assert (sources(page), page.locator(".score").all_inner_texts()) == (every, scores)
    chip(page, "backpack").click()
    assert sources(page) == [name for name in every if name != "e.png"]
    chip(page, "backpack").click()
    assert sources(page) == every


def test_a_match_opens_its_original_at_its_box(record, write_results, find, open_gallery):
    name, turned = "100% #1?.jpg", Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (300, 400)).save(name, exif=turned)
    Image.new("RGB", (800, 600)).save("scan.tiff")
    results = [record(name, box=[40, 30, 140, 270]), record("scan.tiff", box=[0, 10, 700, 500])]
    find(write_results("r.jsonl", results), "-o", "g.html")
    page = open_gallery("g.html")
    page.locator(".picture").first.click()
    expect(page.locator("#stage img")).to_have_attribute("src", Path(name).absolute().as_uri())
    assert box_in_pixels(page, 400) == [40, 30, 140, 270]
    page.keyboard.press("ArrowRight")
    expect(page.locator("#note")).to_contain_text("cannot show its format")
    assert box_in_pixels(page, 800) == [0, 10, 700, 500]
    assert page.get_attribute("#original", "href") == Path("scan.tiff").absolute().as_uri()


def test_a_track_opens_its_video_at_its_time(record, write_results, find, open_gallery):
    write_video("v.webm", "libvpx-vp9")
    write_video("v.avi", "mpeg4")
    place = {"box": [4, 2, 20, 30], "frame": 13, "time": 1.2, "track": Track(1, 0.5, 1.5, 9)}
    results = [record(name, **place) for name in ("v.webm", "v.avi")]
    find(write_results("r.jsonl", results), "-o", "g.html")
    page = open_gallery("g.html")
    page.locator(".picture").first.click()
    assert page.locator("video").evaluate("v => v.currentTime") == pytest.approx(1.2, abs=0.01)
    assert (frame_shown(page), box_in_pixels(page, 32)) == (13, place["box"])
    page.locator("video").evaluate("v => v.currentTime = 0.5")
    expect(page.locator("#box")).to_be_hidden()
    page.click("#later")
    expect(page.locator("#note")).to_contain_text("go to 1.2 seconds")
    assert (frame_shown(page), box_in_pixels(page, 32)) == (13, place["box"])


@pytest.mark.parametrize(("name", "codec"), [("v.webm", "libvpx-vp9"), ("v.mkv", "libx264")])
def test_a_segment_whose_clock_starts_late_opens_at_the_matchs_frame(
    name, codec, record, write_results, find, open_gallery
):
    write_video(name, codec, start=60)
    frames, box = list(video.Video(name)), [4, 2, 20, 30]
    results = [record(name, box=box, frame=n, time=frames[n - 1].time) for n in (13, 1)]
    find(write_results("r.jsonl", results), "-o", "g.html")
    page = open_gallery("g.html")
    page.locator(".picture").first.click()
    for number in (13, 1):
        expect(page.locator("video")).to_be_visible()
        assert (frame_shown(page), box_in_pixels(page, 32)) == (number, box)
        page.click("#later")


def test_a_videos_match_has_its_frame_after_any_number_of_photos(
    record, write_results, find, open_gallery, monkeypatch
):
    for limit, value in {"_THUMBNAILS": 1, "_FULL_PREVIEWS": 1, "_PREVIEWS": 2}.items():
        monkeypatch.setattr(gallery, limit, value)
    write_video("v.avi", "mpeg4")
    Image.new("RGB", (16, 32)).save("a.png")
    box = [4, 2, 20, 30]
    in_video = [record("v.avi", box=box, frame=n, time=(n - 1) / 10) for n in (5, 5, 13, 17)]
    find(write_results("r.jsonl", [record("a.png")] * 3 + in_video), "-o", "g.html")
    page = open_gallery("g.html")
    page.locator(".picture").nth(3).click()
    for number in (5, 5, 13):
        assert (frame_shown(page), box_in_pixels(page, 32)) == (number, box)
        page.click("#later")
    expect(page.locator("#note")).to_contain_text("cannot show its format")


@pytest.mark.parametrize(
    ("name", "kind", "turned_by"),
    [
        ("a.webp", "WEBP", "exif"),
        ("a.jpg", "WEBP", "exif"),
        ("a.png", "PNG", "exif"),
        ("a.avif", "AVIF", "exif"),
        ("a.jpg", "JPEG", "exif"),
        ("a.jpg", "JPEG", "xmp"),
        ("a.jpg", "JPEG", "--rotate"),
    ],
)
def test_a_turned_picture_is_upright_under_its_box(
    name, kind, turned_by, record, write_results, find, open_gallery, monkeypatch
):
    monkeypatch.setattr(gallery, "_THUMBNAILS", 0)
    stored, turned = Image.new("RGB", (300, 400)), Image.Exif()
    stored.paste("red", (0, 0, 150, 200))  # Upright, this is the upper right quarter.
    turned[0x0112] = 6
    tags = {"exif": turned, "xmp": b'<rdf:Description tiff:Orientation="6"/>'}
    stored.save(name, kind, **{key: tag for key, tag in tags.items() if key == turned_by})
    match = record(name, box=[210, 10, 390, 140], rotate=None if turned_by in tags else 90)
    find(write_results("r.jsonl", [match]), "-o", "g.html")
    page = open_gallery("g.html")
    with Image.open(io.BytesIO(page.locator(".picture > *").screenshot())) as card:
        assert card.getpixel((card.width // 2, card.height // 2))[0] > 200
    page.click(".picture")
    assert colour_shown(page)[0] > 200
    assert box_in_pixels(page, 400) == [210, 10, 390, 140]


def test_filters_and_the_page_outlast_a_reload_and_a_visit_to_a_match(
    record, write_results, find, open_gallery, monkeypatch
):
    monkeypatch.setattr(gallery, "_THUMBNAILS", 0)
    Image.new("RGB", (64, 500)).save("a.png")
    results = [record("a.png", 0.9, n % 2, box=[0, n, 20, n + 50]) for n in range(410)]
    find(write_results("r.jsonl", results), "-o", "g.html")
    page = open_gallery("g.html")
    chip(page, "backpack", wanted=False).click()
    page.fill("#source", "a.p")
    page.click("#next")
    places = page.locator(".place").all_text_contents()
    assert len(places) == 5

    def check_cards():
        expect(page.locator("dialog")).to_be_hidden()
        expect(page.locator(".place")).to_have_text(places)
        assert (page.inner_text("#active"), page.input_value("#source")) == ("not backpack", "a.p")

    page.reload()
    check_cards()
    page.locator(".picture").nth(2).click()
    page.reload()
    expect(page.locator("#place")).to_have_text(places[2])
    page.go_back()
    check_cards()
    page.locator(".picture").first.click()
    page.click("#close")
    page.wait_for_url(lambda url: "match" not in url.partition("#")[2])
    page.reload()
    check_cards()


@pytest.mark.parametrize(
    ("output", "shown"),
    [("g.html", "../b.png"), ("../g.html", "b.png"), ("link/g.html", "../../../b.png")],
)
def test_a_gallery_made_from_another_folder_has_the_right_paths(
    output, shown, street, write_results, find, open_gallery, tmp_path, monkeypatch
):
    results = write_results("out/r.jsonl", street).resolve()
    Path("other/far/away").mkdir(parents=True)
    monkeypatch.chdir("other")
    Path("link").symlink_to("far/away")
    assert find(results, "hat", "-o", output).returncode == 0
    page = open_gallery(output)
    assert sources(page) == [shown]
    assert tmp_path.name not in Path(output).read_text()
    page.click(".picture")
    expect(page.locator("#stage img")).to_have_attribute("src", (tmp_path / "b.png").as_uri())


def test_every_match_can_be_reached(record, write_results, find, open_gallery, monkeypatch):
    monkeypatch.setattr(gallery, "_THUMBNAILS", 10)
    Image.new("RGB", (64, 1300)).save("a.png")
    results = [record("a.png", 1 - n / 1e4, n % 2, box=[0, n, 20, n + 50]) for n in range(1201)]
    assert find(write_results("r.csv", results), "hat", "-o", "g.html").returncode == 0
    page, places = open_gallery("g.html"), []
    for _ in range(6):
        places += page.locator(".place").all_text_contents()
        page.click("#next")
    places += page.locator(".place").all_text_contents()
    assert places == [f"box {result.box}" for result in results]
    assert page.locator("canvas").evaluate("c => [c.width, c.height]") == [20, 50]
    chip(page, "backpack").click()
    assert page.inner_text("#shown") == "600 of 1,201"


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.parquet"])
def test_unreliable_attributes_are_marked(name, street, write_results, find, open_gallery):
    marks = {"hat": ("unreliable",), "backpack": ("subjective",)}
    find(write_results(name, street, marks=marks), "hat", "-o", "g.html")
    page = open_gallery("g.html")
    assert page.locator("button.unreliable span").all_inner_texts() == ["hat"]
    assert page.locator("article .unreliable").all_inner_texts() == ["hat"]
    assert "marks hat as unreliable" in page.inner_text("#marks")


def test_an_attribute_is_found_among_sixty(write_results, find, open_gallery):
    names = [f"attribute_{number}" for number in range(60)]
    Image.new("RGB", (16, 32)).save("a.png")
    result = Result("a.png", names, [1] * 60, dict.fromkeys(names, 0.9))
    find(write_results("r.jsonl", [result], {"large": names}), "-o", "g.html")
    page = open_gallery("g.html")
    expect(page.locator(".picture")).to_be_in_viewport(ratio=1)
    page.fill("#attribute", "Attribute 59")
    assert page.locator("[data-wanted=true]:visible").all_inner_texts() == ["attribute_59 1"]


def test_a_card_shows_its_box_and_names_stay_text(record, write_results, find, open_gallery):
    name = "javascript:<!--<script><img src=x onerror=alert(1)>\"'.png"
    Image.new("RGB", (100, 100)).save(name)
    results = [record(name, box=[0, 10, 20, 50]), record("</script>gone.png"), record(name)]
    done = find(write_results("r.jsonl", results), "-o", "g.html", "--limit", 2)
    assert done.returncode == 1
    assert "without a picture: 1, such as </script>gone.png" in done.stderr
    page = open_gallery("g.html")
    assert sources(page) == [name, "</script>gone.png"]
    assert page.locator("img").evaluate("i => [i.naturalWidth, i.naturalHeight]") == [20, 40]
    assert page.locator(".picture").first.get_attribute("href") == Path(name).absolute().as_uri()
    assert "--limit 3" in page.inner_text("#scope")


def test_only_an_unchanged_gallery_is_replaced(street, write_results, find):
    write_results("r.jsonl", street)
    assert find("r.jsonl", "hat", "-o", "g.html").returncode == 0
    assert find("r.jsonl", "hat", "--not", "backpack", "-o", "g.html").returncode == 0
    gallery = Path("g.html").read_text()
    assert "Matches: 0 of 5" in gallery
    for own in (gallery.replace("Matches", "My notes"), "<p>Mine</p>"):
        Path("g.html").write_text(own)
        assert find("r.jsonl", "-o", "g.html").returncode == 2
        assert Path("g.html").read_text() == own
    assert "must end in .html" in find("r.jsonl", "-o", "r.jsonl").stderr


@pytest.mark.parametrize(("name", "passes"), [("v.avi", 1), ("v.mp4", 0)])
def test_a_video_is_not_decoded_from_its_start_for_each_crop(
    name, passes, record, tmp_path, monkeypatch
):
    path = str(tmp_path / name)
    write_video(path, "mpeg4", bf="2")
    frames = {frame.number: frame for frame in video.Video(path)}
    started, start = [], video.Video.__iter__
    monkeypatch.setattr(video.Video, "__iter__", lambda self: started.append(1) or start(self))
    monkeypatch.setattr(record_crops, "_FRAMES_PER_SEEK", 2)
    numbers = [18, 3, 18, 12]
    crops = dict(crops_of([record(path, frame=n, time=frames[n].time) for n in numbers]))
    assert all(np.array_equal(crops[i], frames[n].pixels()) for i, n in enumerate(numbers))
    assert len(started) == passes
    crops = dict(crops_of([record(path, frame=n, time=n / 10) for n in (21, 22)]))
    assert all(isinstance(crops[index], ImageError) for index in range(2))
