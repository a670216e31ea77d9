import http.client
import json
import os
import re
import socket
from unittest.mock import Mock

import pytest
from support import FIXED_MODEL, PEOPLE, ROOT, dropnet

from dropnet import DropnetError
from dropnet.model.shipped_files import shipped_models
from dropnet.serve.models import ServedModels
from dropnet.serve.server import run_server
from dropnet.serve.settings import Settings

pytestmark = pytest.mark.slow

COLLECTOR = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}  # Only read as a setting.


def test_a_model_folder_is_served_and_sigterm_finishes_the_request_in_flight(
    start_command, model_copy
):
    folder = model_copy.rename(model_copy.parent / "pedestrian")
    service = start_command("-m", str(folder), "--device", "cpu", "--precision", "fp32")
    (model,) = service.get("/v1/models").json()["models"]
    assert (model["name"], model["device"], model["precision"]) == ("pedestrian", "cpu", "fp32")

    crop = PEOPLE[0].read_bytes()
    in_flight = service.begin(len(crop), crop[:100])
    service.get("/livez")  # By its answer, the service has read the head above.
    service.process.terminate()

    def stopped_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", service.port)) != 0

    service.wait_for(stopped_listening)
    in_flight.sendall(crop[100:])
    answer = http.client.HTTPResponse(in_flight)
    answer.begin()
    assert len(json.loads(answer.read())["results"][0]["scores"]) == 30
    assert service.process.wait(30) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--device", "cuda"], "cuda"),
        (["-m", FIXED_MODEL, "--detector", "./none.onnx"], "none.onnx"),
    ],
)
def test_what_stops_the_start_is_named_with_status_2(arguments, cause):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = dropnet("serve", "--port", "0", *arguments, env=variables)
    assert done.returncode == 2
    assert cause in done.stderr.lower() and "Traceback" not in done.stderr


def test_by_default_it_serves_every_shipped_model(start_command):
    service = start_command()
    for name in shipped_models():
        assert (
            "scores" in service.predict(name, content=PEOPLE[0].read_bytes()).json()["results"][0]
        )
    assert len(service.get("/v1/models").json()["models"]) == len(shipped_models()) >= 2


def test_a_port_in_use_is_named(service):
    done = dropnet("serve", "-m", FIXED_MODEL, "--port", service.port)
    assert done.returncode == 2
    assert f"port {service.port}: Address already in use" in done.stderr


def test_a_failure_inside_uvicorns_start_is_the_commands_error(monkeypatch):
    monkeypatch.setattr("signal.signal", Mock())
    monkeypatch.setattr("dropnet.serve.server.gc", Mock())
    monkeypatch.setattr("dropnet.serve.batcher.Batcher.start", Mock(side_effect=RuntimeError))
    with pytest.raises(DropnetError, match="did not start"):
        run_server(Settings(models=(str(FIXED_MODEL),), device="cpu"), "127.0.0.1", 0, print)


def test_two_models_cannot_share_a_name(model_copy):
    folder = model_copy.rename(model_copy.parent / "face")
    with pytest.raises(DropnetError, match="both be served as 'face'"):
        ServedModels(Settings(models=("face", str(folder))))


def test_options_win_over_variables():
    variables = {
        "DROPNET_MODELS": os.pathsep.join(["face", "my model"]),
        "DROPNET_DEVICE": "cuda",
        "DROPNET_THREADS": "3",
        "DROPNET_API_KEY": "0123456789abcdef\n",
        "DROPNET_NO_API_KEY": "0",
        "DROPNET_MAX_IMAGES": "5",
    }
    settings = Settings.read(variables, device="cpu", threads=None)
    assert (settings.models, settings.device, settings.threads) == (("face", "my model"), "cpu", 3)
    assert (settings.api_keys, settings.no_api_key) == (("0123456789abcdef",), False)
    assert settings.limits.max_images == 5


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DROPNET_API_KEY": "short"}, "at least 16"),
        ({"DROPNET_API_KEY": "0123456789abcdef", "DROPNET_NO_API_KEY": "1"}, "Choose one"),
        ({"DROPNET_API_KEYS": "0123456789abcdef,short"}, "at least 16"),
        ({"DROPNET_CORS_ORIGINS": "*"}, "no CORS origin"),
        ({"DROPNET_CORS_ORIGINS": "shop.example"}, "no CORS origin"),
        ({"DROPNET_CORS_ORIGINS": "https://shop.example/app"}, "no CORS origin"),
        ({"DROPNET_REQUEST_SECONDS": "5"}, "at least DROPNET_BODY_SECONDS"),
        (COLLECTOR | {"OTEL_TRACES_SAMPLER_ARG": "10"}, "from 0 to 1"),
        (COLLECTOR | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "OTLP over HTTP"),
        ({"DROPNET_MAX_BYTES": "5MB"}, "DROPNET_MAX_BYTES cannot be '5MB'"),
        ({"DROPNET_MAX_IMAGES": "5000"}, "DROPNET_QUEUE_IMAGES must be at least"),
    ],
)
def test_a_bad_variable_is_named(variables, cause):
    with pytest.raises(DropnetError, match=cause):
        Settings.read(variables)


def test_the_service_uses_no_private_name_of_bentoml():
    sources = [*ROOT.glob("src/dropnet/serve/*.py"), ROOT / "serve/service.py"]
    assert len(sources) > 10
    assert [
        p.name for p in sources if re.search(r"bentoml\._|_bentoml_(sdk|impl)", p.read_text())
    ] == []
