import base64
import io

import bentoml
import pytest
from PIL import Image
from support import PEOPLE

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
        ("too_many_boxes", {"json": {"images": [BASE64], "boxes": [BOXES * 2]}}),
        ("too_many_boxes", {"json": {"images": [BASE64], "boxes": [[[]] * 999]}}),
        ("too_many_pixels", {"content": PHOTO, "params": {"box": ["0,0,999,999"] * 3}}),
        ("unreadable_image", {"content": b"words", "params": {"box": ["1,2,3,4"] * 2}}),
    ]:
        assert service.predict(**request).json()["error"]["code"] == code
