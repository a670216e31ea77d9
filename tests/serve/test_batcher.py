import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from support import FIXED_MODEL, PEOPLE

from dropnet import Tagger
from dropnet.pipeline import Pipeline

pytestmark = pytest.mark.slow

CROPS = [path.read_bytes() for path in PEOPLE]


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)


def occupy(service, pool):
    """Keeps the service's one thread in a batch until the gate opens."""
    service.gate.open.clear()
    first = pool.submit(service.predict, content=CROPS[0])
    service.wait_for(lambda: service.gate.batch_sizes == [1])
    return first


def test_waiting_requests_share_a_batch_and_keep_their_own_answers(start, pool):
    service = start(models=("pedestrian", "face"))
    occupy(service, pool)
    bad = pool.submit(service.predict, content=CROPS[0][:900])
    service.wait_for_queue(2)
    face = pool.submit(service.predict, "face", content=CROPS[0])
    options = [{"threshold": "hat=0"} if index % 2 else {} for index in range(len(CROPS))]
    answers = [
        pool.submit(service.predict, content=crop, params=params)
        for crop, params in zip(CROPS, options, strict=True)
    ]
    service.wait_for_queue(3 + len(CROPS))
    service.gate.open.set()

    usual = Tagger(FIXED_MODEL, device="cpu").tag(CROPS)
    with_hat = Tagger(FIXED_MODEL, device="cpu", overrides={"hat": 0}).tag(CROPS)
    for index, answer in enumerate(answers):
        (record,) = answer.result().json()["results"]
        expected = (with_hat if options[index] else usual)[index]
        assert record["scores"] == pytest.approx(expected.scores, abs=2e-5)
        assert record["tags"] == expected.tags
    assert bad.result().status_code == 422
    assert "is_crop" in face.result().json()["results"][0]["scores"]
    assert service.gate.batch_sizes == [1, len(CROPS)]


def test_a_long_request_keeps_its_order_and_lets_a_short_one_pass(start, pool):
    service = start()
    occupy(service, pool)
    files = [("f", (str(index), CROPS[index % 7])) for index in range(64)]
    long = pool.submit(service.predict, files=files)
    service.wait_for_queue(65)
    pool.submit(service.predict, content=CROPS[0])
    service.wait_for_queue(66)
    service.gate.open.set()

    records = long.result().json()["results"]
    assert service.gate.batch_sizes == [1, 32, 32, 1]  # The last holds the long one's last crop.
    assert [record["source"] for record in records] == [str(index) for index in range(64)]
    for record, expected in zip(
        records, Tagger(service.model.pipeline.model.path).tag(CROPS[:7]) * 10, strict=False
    ):
        assert record["scores"] == pytest.approx(expected.scores, abs=2e-5)


@pytest.mark.parametrize(
    "limits",
    [
        {"queue_requests": 2},
        {"max_images": 2, "queue_images": 2},
        {"max_pixels": 25_000, "queue_pixels": 25_000},
    ],
)
def test_past_its_capacity_it_answers_503_without_waiting(start, pool, limits):
    square = io.BytesIO()
    Image.new("RGB", (100, 100)).save(square, "PNG")
    service = start(**limits)
    service.gate.open.clear()
    admitted = [pool.submit(service.predict, content=square.getvalue()) for _ in range(2)]
    service.wait_for_queue(2)

    refused = service.predict(content=square.getvalue())
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert refused.json()["error"]["code"] == "busy"
    assert service.get("/readyz").status_code == 200

    service.gate.open.set()
    assert [answer.result().status_code for answer in admitted] == [200, 200]
    assert service.predict(content=square.getvalue()).status_code == 200


def test_an_abandoned_request_leaves_the_queue_and_never_runs(start, pool):
    service = start()
    first = occupy(service, pool)
    abandoned = service.begin(len(CROPS[0]), CROPS[0])
    service.wait_for_queue(2)
    abandoned.close()
    service.wait_for_queue(1)
    service.gate.open.set()
    assert first.result().status_code == service.predict(content=CROPS[0]).status_code == 200
    assert service.gate.batch_sizes == [1, 1]


@pytest.mark.parametrize("route", ["/v1/models/pedestrian/predict", "/predict"])
def test_a_request_that_waits_too_long_gets_503_and_leaves_the_queue(start, route):
    service = start(body_seconds=0.5, request_seconds=0.5)
    service.gate.open.clear()
    model = {"model": "pedestrian"} if route == "/predict" else {}
    answer = service.post(route, json={"images": [base64.b64encode(CROPS[0]).decode()], **model})
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
    assert "not ready in 0.5 seconds" in answer.json()["error"]["message"]
    service.wait_for_queue(0)


def test_photos_are_decoded_one_at_a_time_while_crops_go_on(start, pool, monkeypatch):
    photo = io.BytesIO()
    Image.new("L", (2100, 2100)).save(photo, "PNG")
    service = start(threads=2)
    prepare, begun, go_on = Pipeline.prepare, [], threading.Event()

    def slow_for_photos(self, source, content):
        if source == "photo":
            begun.append(threading.get_ident())
            go_on.wait(30)
        return prepare(self, source, content)

    monkeypatch.setattr(Pipeline, "prepare", slow_for_photos)
    files = [("f", ("photo", photo.getvalue()))] * 2
    photos = [pool.submit(service.predict, files=files) for _ in range(2)]
    service.wait_for_queue(4)
    assert service.predict(content=CROPS[0]).status_code == 200
    assert len(begun) == 1
    go_on.set()
    assert [len(answer.result().json()["results"]) for answer in photos] == [2, 2]
    assert len(set(begun)) == 1


def test_a_model_that_keeps_failing_turns_the_probes_false(start):
    service = start()
    service.gate.failure = RuntimeError("The device is gone.")
    probes = []
    for _ in range(3):
        assert service.predict(content=CROPS[0]).json()["error"]["code"] == "internal_error"
        probes.append((service.get("/livez").status_code, service.get("/readyz").status_code))
    assert probes == [(200, 200), (200, 200), (503, 503)]
    probe = service.get("/readyz")
    assert (probe.json()["error"]["code"], probe.headers["Retry-After"]) == ("model_failing", "1")
    service.gate.failure = None
    assert service.predict(content=CROPS[0]).status_code == 200
    assert service.get("/livez").status_code == 200
