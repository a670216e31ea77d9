"""The service under BentoML's own commands."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import bentoml
import httpx
import psutil
import pytest
from support import FIXED_MODEL, PEOPLE, ROOT

from dropnet.serve.service import create_service
from dropnet.serve.settings import Settings

pytestmark = pytest.mark.slow

BENTOML = [sys.executable, "-m", "bentoml"]
CROP = PEOPLE[0].read_bytes()
EXTENDED = """
import asyncio
import os

import bentoml

from dropnet.serve.service import Tagging, create_service
from dropnet.serve.settings import Settings


class Shop(Tagging):
    @bentoml.api
    async def names(self, seconds: float = 0) -> list[str]:
        await asyncio.sleep(seconds)
        return list(self.models.by_name)


service = create_service(Settings.read(os.environ), Shop, traffic={"timeout": 3})
"""


@pytest.fixture
def variables(tmp_path):
    # With BentoML's debug switch, a usage report would be logged, and never sent.
    return os.environ | {
        "BENTOML_HOME": str(tmp_path),
        "BENTOML_DO_NOT_TRACK": "true",
        "__BENTOML_DEBUG_USAGE": "true",
        "DROPNET_MODELS": str(FIXED_MODEL),
        "DROPNET_THREADS": "1",
    }


@pytest.fixture
def bentoml_serve(tmp_path, client_of):
    @contextmanager
    def bentoml_serve(what, variables, *options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        client = client_of(port)
        client.log = tmp_path / "serve.log"
        command = [*BENTOML, "serve", what, "--port", str(port), *options]
        with client.log.open("w") as log:
            client.process = subprocess.Popen(
                command, cwd=tmp_path, env=variables, stdout=log, stderr=log
            )

        def is_ready():
            assert client.process.poll() is None, client.log.read_text()
            with suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        try:
            client.wait_for(is_ready, seconds=120)
            yield client
        finally:
            client.close()
            client.process.terminate()
            client.process.wait(60)

    return bentoml_serve


def build_bento(folder, variables):
    source = shutil.copytree(ROOT / "serve", folder / "serve")
    shutil.rmtree(source / "wheels", ignore_errors=True)
    (source / ".env").write_text("DROPNET_API_KEY=not-for-the-bento")
    build_wheel = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d"]
    subprocess.run([*build_wheel, source / "wheels"], cwd=ROOT, check=True)
    unset = {name: value for name, value in variables.items() if name != "BENTOML_DO_NOT_TRACK"}
    build = [*BENTOML, "build", "serve", "--version", "1"]
    built = subprocess.run(build, cwd=folder, env=unset, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "Tracking Payload" not in built.stdout + built.stderr
    shutil.rmtree(source)
    return folder / "bentos/dropnet/1"


def test_a_bento_serves_outside_the_checkout_under_bentomls_own_settings(
    tmp_path, variables, bentoml_serve, collector, tagger
):
    bento = build_bento(tmp_path, variables)
    (wheel,) = bento.glob("src/wheels/*")
    packed = {path.name for path in bento.glob("src/**/*") if path.is_file()}
    assert packed == {"bentofile.yaml", "service.py", wheel.name}
    requirements = (bento / "env/python/requirements.txt").read_text()
    assert f"./wheels/{wheel.name}" in requirements and "dropnet[serve]" in requirements

    # The bento's own wheel comes before the checkout on the path.
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    variables["PYTHONPATH"] = str(tmp_path / "installed")
    variables["DROPNET_MODELS"] += f"{os.pathsep}face"
    variables["BENTOML_CONFIG_OPTIONS"] = f"""
        services.workers=2
        services.http.cors.enabled=true
        services.http.cors.access_control_allow_origins=https://shop.example
        services.tracing.exporter_type=otlp
        services.tracing.sample_rate=1.0
        services.tracing.otlp.protocol=http
        services.tracing.otlp.endpoint={collector.url}/v1/traces
    """
    with bentoml_serve("dropnet:1", variables) as service:
        headers = {"Origin": "https://shop.example", "X-Request-ID": "from-the-shop"}
        answer = service.predict("small", content=CROP, headers=headers)
        (record,), (expected,) = answer.json()["results"], tagger.tag([CROP])
        assert record["scores"] == pytest.approx(expected.scores, abs=2e-5)
        assert answer.headers["Access-Control-Allow-Origin"] == "https://shop.example"
        as_java_asks = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}
        assert service.predict("face", content=CROP, headers=as_java_asks).is_success
        assert service.get("/v1/models", headers={"Origin": "https://a.example"}).status_code == 403
        assert "<title>dropnet</title>" in service.get("/").text
        assert service.get("/v1/models/face").is_success
        sockets = psutil.Process(service.process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        service.wait_for(lambda: "from-the-shop" in str(collector.spans))
        assert "from-the-shop" in [line["request_id"] for line in service.log_lines()]
        check_that_two_workers_add_up(service, tagger)


def check_that_two_workers_add_up(service, tagger):
    """Each worker in turn is paused, so that the other must answer."""
    children = psutil.Process(service.process.pid).children()
    workers = [child for child in children if "--worker-id" in child.cmdline()]
    assert len(workers) == 2
    fresh = {"Connection": "close"}
    service.get("/livez", headers=fresh)
    service.headers.update(fresh)
    sent = [CROP]
    for paused, crops in zip(workers, [PEOPLE[1:3], PEOPLE[3:]], strict=True):
        paused.suspend()
        try:
            sent += [path.read_bytes() for path in crops]
            service.predict("small", files=[("f", crop) for crop in sent[-len(crops) :]])
            judged = service.metric("dropnet_images_total", model="small", outcome="judged")
            samples = service.samples()
        finally:
            paused.resume()
        assert judged == len(sent)
        rates = {
            sample.labels["attribute"]: sample.value
            for sample in samples
            if (sample.name, sample.labels.get("model")) == ("dropnet_positive_rate", "small")
        }
        columns = zip(*(result.vector for result in tagger.tag(sent)), strict=True)
        means = {n: sum(c) / len(sent) for n, c in zip(tagger.attributes, columns, strict=True)}
        assert rates == pytest.approx(means)
        assert [s.value for s in samples if s.name == "dropnet_model_info"] == [1, 1]

    workers[1].kill()  # Its crops stay in the totals, and leave the window.
    service.wait_for(lambda: not workers[1].is_running())
    assert service.metric("dropnet_images_total", model="small", outcome="judged") == len(sent)
    assert service.metric("dropnet_recent_crops", model="small") <= len(sent) - 2


def test_a_new_api_method_is_served_behind_the_key_and_no_usage_is_reported(
    tmp_path, variables, bentoml_serve
):
    shutil.copytree(FIXED_MODEL, tmp_path / "app/small")
    (tmp_path / "app/shop.py").write_text(EXTENDED)
    variables["DROPNET_MODELS"] = "./small"  # The check must look where the workers do.
    variables["DROPNET_API_KEY"] = key = "a-key-for-these-tests"
    del variables["BENTOML_DO_NOT_TRACK"]
    with bentoml_serve("shop:service", variables, "--working-dir", "app") as service:
        assert service.post("/names", json={}).status_code == 401
        with bentoml.SyncHTTPClient(service.url, token=key) as client:
            assert client.names() == ["small"]
        service.headers["Authorization"] = f"Bearer {key}"
        assert service.post("/names", json={"seconds": 60}).status_code == 504
    assert "Tracking Payload" not in service.log.read_text()


def test_a_bad_model_stops_bentoml_serve_with_its_cause(tmp_path, variables, model_copy):
    (tmp_path / "shop.py").write_text(EXTENDED)
    for graph in model_copy.glob("*.onnx"):
        graph.write_bytes(graph.read_bytes()[:-1])
    done = subprocess.run(
        [*BENTOML, "serve", "shop:service"],
        cwd=tmp_path,
        env=variables | {"DROPNET_MODELS": str(model_copy), "BENTOML_DO_NOT_TRACK": "false"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 2
    assert f"dropnet cannot serve: {model_copy}" in done.stderr and "Traceback" not in done.stderr
    assert "Tracking Payload" in done.stdout + done.stderr  # An operator's own choice stands.


def test_only_in_a_container_is_the_address_left_to_bentoml(monkeypatch):
    assert create_service(Settings()).config["http"] == {"host": "127.0.0.1"}
    monkeypatch.setenv("BENTOML_CONTAINERIZED", "true")
    assert "http" not in create_service(Settings()).config
