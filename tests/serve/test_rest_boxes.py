import base64
import io

import bentoml
import numpy as np
import pytest
from PIL import Image
from support import PEOPLE

from dropnet import Tagger

pytestmark = pytest.mark.slow

PHOTO = PEOPLE[0].read_bytes()
BASE64 = base64.b64encode(PHOTO).decode()
BOXES = [[2, 3, 30, 60], [5, 1, 25, 44]]


def test_every_kind_of_request_gives_the_scores_of_the_crops_alone(start, tagger):
    service = start()
    alone = tagger.tag([Image.open(io.BytesIO(PHOTO)).crop(box) for box in BOXES])
    query = {"box": ["2,3,30,60", "5,1,25.2,44"]}
    with bentoml.SyncHTTPClient(service.url) as client:
        answers = [
            service.predict(content=PHOTO, params=query).json(),
            service.predict(files={"f": PHOTO}, params=query).json(),
            service.predict(json={"images": [BASE64], "boxes": [BOXES]}).json(),
            client.predict("pedestrian", [BASE64], boxes=[BOXES]),
        ]
    for answer in answers:
        assert [record["box"] for record in answer["results"]] == BOXES
        for record, crop in zip(answer["results"], alone, strict=True):
            assert record["scores"] == pytest.approx(crop.scores, abs=2e-5)


def test_records_follow_the_images_and_their_boxes(start):
    service = start(max_images=4, queue_images=4)
    body = {"images": [BASE64, BASE64, "!", BASE64], "boxes": [BOXES * 20, [], BOXES, BOXES]}
    records = service.predict(json=body, params={"threshold": "hat=0"}).json()["results"]
    sources = ["images[0]"] * 40 + ["images[2]"] * 2 + ["images[3]"] * 2
    assert [record["source"] for record in records] == sources
    assert [record["box"] for record in records] == BOXES * 22
    assert ["hat" in r.get("tags", ()) for r in records] == [s != "images[2]" for s in sources]
    assert max(service.gate.batch_sizes) == 32


def test_a_bad_box_is_a_record_and_bad_requests_are_refused(start):
    width, height = Image.open(io.BytesIO(PHOTO)).size
    service = start(max_boxes=3, max_pixels=3 * width * height)
    answer = service.predict(content=PHOTO, params={"box": "9,9,9,9"})
    assert (answer.status_code, answer.json()["results"][0]["error"]["code"]) == (200, "empty_box")
    for code, request in [
        ("invalid_boxes", {"content": PHOTO, "params": {"box": "1,2,3"}}),
        ("invalid_boxes", {"content": PHOTO, "params": {"box": "1,2,3,inf"}}),
        ("invalid_boxes", {"files": [("f", PHOTO)] * 2, "params": {"box": "1,2,3,4"}}),
        ("invalid_boxes", {"json": {"images": [BASE64], "boxes": []}}),
        ("invalid_boxes", {"json": {"images": [""], "boxes": [[]]}, "params": {"box": "1,2,3,4"}}),
        ("invalid_boxes", {"content": PHOTO, "params": {"box_id": "a"}}),
        ("invalid_boxes", {"content": PHOTO, "params": {"box": "1,2,3,4", "box_id": "a" * 256}}),
        ("invalid_boxes", {"json": {"images": [BASE64], "boxes": [BOXES], "box_ids": [[1]]}}),
        ("too_many_boxes", {"json": {"images": [BASE64], "boxes": [BOXES * 2]}}),
        ("too_many_boxes", {"json": {"images": [BASE64], "boxes": [[[]] * 999]}}),
        ("too_many_pixels", {"content": PHOTO, "params": {"box": ["0,0,999,999"] * 3}}),
        ("unreadable_image", {"content": b"words", "params": {"box": ["1,2,3,4"] * 2}}),
    ]:
        assert service.predict(**request).json()["error"]["code"] == code


def test_ids_come_back_with_their_boxes_also_in_error_records(start):
    service, boxes, ids = start(), [*BOXES, [9, 9, 9, 9]], [7, "é, 2", "empty"]
    query = {"box": [",".join(map(str, box)) for box in boxes], "box_id": ids}
    with bentoml.SyncHTTPClient(service.url) as client:
        answers = [
            service.predict(content=PHOTO, params=query).json(),
            service.predict(json={"images": [BASE64], "boxes": [boxes], "box_ids": [ids]}).json(),
            client.predict("pedestrian", [BASE64], boxes=[boxes], box_ids=[ids]),
        ]
    for answer in answers:
        assert [record["box_id"] for record in answer["results"]] == ["7", "é, 2", "empty"]
        assert [record["box"] for record in answer["results"]] == boxes

    many = [f"track-{number}" for number in range(254)]  # Far more strings than images are allowed.
    body = {"box_ids": [many, ["a", "b"]], "images": [BASE64, "!"], "boxes": [BOXES * 127, BOXES]}
    records = service.predict(json=body).json()["results"]
    assert [record["box_id"] for record in records] == [*many, "a", "b"]


def test_detection_gives_the_records_of_tag_scene_for_each_image(start, folders, yolox):
    service = start(models=("red",), detectors=[yolox])
    frames = np.full((2, 256, 256, 3), 90, np.uint8)
    frames[0, 96:128, 32:64] = frames[0, 128:160, 192:224] = (255, 0, 0)
    files = [io.BytesIO(), io.BytesIO()]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    texts = [base64.b64encode(file.getvalue()).decode() for file in files]

    records = service.predict("red", json={"images": texts}, params="detect=true").json()["results"]
    tagger = Tagger(folders / "red", detector=yolox)
    expected = [r for n in (0, 1) for r in tagger.tag_scene(frames[n], source=f"images[{n}]")]
    assert records == [result.to_dict() for result in expected]
    assert ["vector" in record for record in records] == [True, True, False]
    assert records[2]["withheld"]["code"] == "nothing_detected"
    with bentoml.SyncHTTPClient(service.url) as client:
        assert client.predict("red", texts, detect=True)["results"] == records

    assert "box" not in service.predict("red", json={"images": texts}).json()["results"][0]
    both = service.predict("red", content=PHOTO, params="detect=true&box=1,2,30,40")
    assert both.json()["error"]["code"] == "invalid_option"
    assert service.predict("red", content=b"words", params="detect=true").status_code == 422


def test_a_request_sets_the_detectors_least_confidence_for_itself_alone(start, yolox):
    service = start(models=("red",), detectors=[yolox])
    frame, file = np.full((256, 256, 3), 90, np.uint8), io.BytesIO()
    frame[96:128, 32:64], frame[128:160, 192:224] = (255, 0, 0), (100, 0, 0)
    Image.fromarray(frame).save(file, "PNG")

    def ask(options):
        return service.predict("red", content=file.getvalue(), params=options).json()

    both = ask("detect=true&min_confidence=0.3")["results"]
    assert [record["confidence"] for record in both] == pytest.approx([0.9, 0.353], abs=0.001)
    assert [record["box"] for record in ask("detect=true")["results"]] == [both[0]["box"]]
    with bentoml.SyncHTTPClient(service.url) as client:
        texts = [base64.b64encode(file.getvalue()).decode()]
        assert client.predict("red", texts, detect=True, min_confidence=0.3)["results"] == both
    wrong = [f"detect=true&min_confidence={text}" for text in ("0", "50", "nan", "", "high")]
    for options in (*wrong, "min_confidence=0.3"):
        assert ask(options)["error"]["code"] == "invalid_option"
