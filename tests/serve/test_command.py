import http.client
import json
import os
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
from support import PEOPLE, dropnet

from dropnet import DropnetError
from dropnet.serve.served_models import ServedModels
from dropnet.serve.server import run_server
from dropnet.serve.settings import Settings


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
    [(["--host", "0.0.0.0"], "--no-api-key"), (["--device", "cuda"], "cuda")],
)
def test_what_stops_the_start_is_named_with_status_2(arguments, cause):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = dropnet("serve", "--port", "0", *arguments, env=variables)
    assert done.returncode == 2
    assert cause in done.stderr.lower() and "Traceback" not in done.stderr


def test_a_port_in_use_is_named(service):
    done = dropnet("serve", "--port", service.port)
    assert done.returncode == 2
    assert f"port {service.port}: Address already in use" in done.stderr


def test_a_failure_inside_uvicorns_start_is_the_commands_error(monkeypatch):
    monkeypatch.setattr("signal.signal", Mock())
    monkeypatch.setattr("uvicorn.Config.configure_logging", Mock())
    monkeypatch.setattr("dropnet.serve.batcher.Batcher.start", Mock(side_effect=RuntimeError))
    with pytest.raises(DropnetError, match="did not start"):
        run_server(Settings(models=("face",), device="cpu"), "127.0.0.1", 0, print)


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
    assert (settings.api_key, settings.no_api_key) == ("0123456789abcdef", False)
    assert settings.limits.max_images == 5


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DROPNET_API_KEY": "short"}, "at least 16"),
        ({"DROPNET_API_KEY": "0123456789abcdef", "DROPNET_NO_API_KEY": "1"}, "Choose one"),
        ({"DROPNET_MAX_BYTES": "5MB"}, "DROPNET_MAX_BYTES cannot be '5MB'"),
        ({"DROPNET_MAX_IMAGES": "5000"}, "DROPNET_QUEUE_IMAGES must be at least"),
    ],
)
def test_a_bad_variable_is_named(variables, cause):
    with pytest.raises(DropnetError, match=cause):
        Settings.read(variables)


def test_usage_reports_are_off_even_if_bentoml_looked_first():
    script = (
        "from bentoml._internal.utils.analytics.usage_stats import do_not_track\n"
        "print(do_not_track()); import dropnet.serve.service; print(do_not_track())"
    )
    variables = os.environ | {"BENTOML_DO_NOT_TRACK": "false"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert printed.split() == ["False", "True"]
