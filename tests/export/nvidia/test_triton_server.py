"""The repository in the real server, from NVIDIA's PyTriton wheel, on the CPU."""

import json
import os
import shutil
import socket
import subprocess
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from dropnet.export.deploy.triton import write_triton_models

pytestmark = pytest.mark.slow


@contextmanager
def serving(wheel, repository, backends):
    """Yields a function that sends a request to the server."""
    shutil.copytree(wheel / "pytriton/tritonserver/backends", backends)
    version = sysconfig.get_python_version()
    stub = wheel / f"pytriton/tritonserver/python_backend_stubs/{version}"
    shutil.copytree(stub, backends / "python", dirs_exist_ok=True)
    for name in ("onnxruntime", "tensorrt"):
        shutil.copytree(Path(__file__).with_name("stand_in_triton"), backends / name)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        wheel / "pytriton/tritonserver/bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        *("--http-address=127.0.0.1", f"--http-port={port}"),
        *("--allow-grpc=false", "--allow-metrics=false"),
    ]
    libraries = [wheel / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "ORT_DISABLE_TELEMETRY": "1",
    }

    def ask(path, body=None):
        url, data = f"http://127.0.0.1:{port}/v2/{path}", body and json.dumps(body).encode()
        try:
            with build_opener(ProxyHandler({})).open(url, data, timeout=60) as reply:
                return json.loads(reply.read() or "null")
        except HTTPError as error:
            raise OSError(error.read()) from error  # The body names the cause.

    # Its Python backend needs NumPy 1. That lies in the wheel's folder, which it searches first.
    with subprocess.Popen(command, env=environment, cwd=wheel) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                assert server.poll() is None and time.monotonic() < deadline
                with suppress(OSError):
                    ask("health/ready")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.terminate()


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_the_ensemble_gives_taggers_scores_and_unknown(
    nvidia_packages, masked, tmp_path, request, backend
):
    crops, engine, given = masked.crops, None, {"name": "crops", "datatype": "UINT8"}
    if backend == "tensorrt":
        crops, engine = crops.transpose(0, 3, 1, 2), request.getfixturevalue("masked_engine")
        given = {"name": "pixels", "datatype": "FP32"}
    network, _, ensemble = write_triton_models(masked.model, tmp_path / "repository", engine)
    body = {"inputs": [given | {"shape": crops.shape, "data": crops.ravel().tolist()}]}
    with serving(nvidia_packages / "pytriton", network.parent, tmp_path / "backends") as ask:
        alone, both = (ask(f"models/{m.name}/infer", body)["outputs"] for m in (network, ensemble))
        parameters = ask(f"models/{ensemble.name}/config")["parameters"]

    assert [output["name"] for output in alone] == ["scores"]
    found = {output["name"]: np.reshape(output["data"], output["shape"]) for output in both}
    names = np.array(json.loads(parameters["attributes"]["string_value"]))
    for record, scores, unknown in zip(
        masked.records, found["scores"], found["unknown"], strict=True
    ):
        assert names[unknown].tolist() == (record.unknown or [])
        np.testing.assert_allclose(scores, list(record.scores.values()), atol=1e-4)
