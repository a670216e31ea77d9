import numpy as np
import pytest
from support import PEOPLE

from dropnet import Tagger
from dropnet.serve.metrics import Metrics, ModelMetrics

pytestmark = pytest.mark.slow


def test_metrics_count_what_was_served_under_the_models_own_thresholds(start):
    service = start()
    files = [("f", path.read_bytes()) for path in PEOPLE] + [("f", b"words")]
    service.predict(files=files, params={"threshold": ["hat=0", "bag=0"]})
    service.predict("cats")

    model = {"model": "pedestrian"}
    assert service.metric("dropnet_request_seconds_count", **model) == 1
    assert service.metric("dropnet_batch_size_count", **model) == 1
    assert service.metric("dropnet_batch_size_sum", **model) == len(PEOPLE)
    assert service.metric("dropnet_images_total", **model, outcome="judged") == len(PEOPLE)
    assert service.metric("dropnet_images_total", **model, outcome="failed") == 1
    assert service.metric("dropnet_refusals_total", code="unknown_model") == 1
    results = Tagger(service.model.pipeline.model.path).tag(PEOPLE)
    samples = {(s.name, s.labels.get("attribute")): s.value for s in service.samples()}
    for column, name in enumerate(service.model.info.attributes):
        count = sum(result.vector[column] for result in results)
        assert samples["dropnet_positives_total", name] == count
        assert samples["dropnet_positive_rate", name] == pytest.approx(count / len(PEOPLE))


def test_withheld_crops_count_as_no_positives(start):
    service = start(models=("face",))
    service.predict("face", content=PEOPLE[0].read_bytes(), params="threshold=is_crop=0")
    assert service.metric("dropnet_images_total", model="face", outcome="withheld") == 1
    assert sum(s.value for s in service.samples() if s.name == "dropnet_positives_total") == 0


def test_the_rate_follows_recent_crops_and_names_stay_text():
    metrics = Metrics()
    model = ModelMetrics(metrics, "m", ['a"\nb'], version="", hash="", precision="", device="")
    for positive, crops in ((True, 1200), (False, 700), (False, 50)):
        model.count(np.full((crops, 1), positive), withheld=0, failed=0)
    lines = metrics.exposition().decode().splitlines()
    assert r'dropnet_positive_rate{attribute="a\"\nb",model="m"} 0.25' in lines
    assert r'dropnet_positives_total{attribute="a\"\nb",model="m"} 1200.0' in lines


def test_no_request_adds_a_series(start):
    service = start()
    before = [(sample.name, sample.labels) for sample in service.samples()]
    service.get("/some/path")
    service.request("PUT", "/v1/models/other")
    service.predict("other", content=b"words")
    service.post("/predict", json={"model": "other", "images": []})
    service.predict(files={"f": ("name", PEOPLE[0].read_bytes())}, params={"threshold": "hat=0"})
    assert [(sample.name, sample.labels) for sample in service.samples()] == before
