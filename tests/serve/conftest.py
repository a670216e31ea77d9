import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import onnx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from scenes import conftest as scenes
from support import DROPNET, FIXED_MODEL

from dropnet.files import sha256
from dropnet.serve.models import ServedModels
from dropnet.serve.server import create_server
from dropnet.serve.settings import Limits, Settings

yolox = scenes.yolox


def write_colour_model(folder, subject, height, width, crop_colour):
    """A model of 60 attributes that takes a picture for a crop if enough of it has one colour.

    `odd` is marked unusable, and the `age_*` group is subjective.
    """
    groups = {
        "age": [f"age_{n}" for n in ("young", "teenager", "adult", "old")],
        "upper": [f"upper_colour_{n}" for n in range(12)],
        "lower": [f"lower_colour_{n}" for n in range(12)],
    }
    names = ["hat", "odd", *(f"attribute_{n}" for n in range(29))]
    names += [*(name for group in groups.values() for name in group), "is_crop"]
    weights = np.random.default_rng(0).normal(0, 0.005, (3, len(names))).astype(np.float32)
    bias = np.zeros(len(names), np.float32)
    weights[:, -1], bias[-1] = (np.eye(3)[crop_colour] * 3 - 1) / 4, -10
    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        colours (uint8[N, {height}, {width}, 3] images) => (float[N, {len(names)}] scores) {{
            pixels = Cast <to = 1> (images)
            mean = ReduceMean <axes = [1, 2], keepdims = 0> (pixels)
            logits = Gemm (mean, weights, bias)
            scores = Sigmoid (logits)
        }}""")
    for name, values in {"weights": weights, "bias": bias}.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    spec = json.loads((FIXED_MODEL / "spec.json").read_text())
    spec |= {
        "attributes": names,
        "groups": groups,
        "subject": subject,
        "crop_attribute": "is_crop",
        "input_size": {"height": height, "width": width},
        "thresholds": {name: dict.fromkeys(names, 0.5) for name in spec["thresholds"]},
        "marks": {"odd": ["unusable"], **{name: ["subjective"] for name in groups["age"]}},
        "files": {"fp32": {"name": "model.onnx", "sha256": sha256(graph.SerializeToString())}},
        "parity": {"fp32": spec["parity"]["fp32"]},
    }
    folder.mkdir()
    onnx.save(graph, folder / "model.onnx")
    (folder / "spec.json").write_text(json.dumps(spec))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """`pedestrian` is the fixed model. To `red` a person is red, and to `face` a face is blue."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(FIXED_MODEL, folder / "pedestrian")
    write_colour_model(folder / "red", "person", 64, 32, crop_colour=0)
    write_colour_model(folder / "face", "face", 32, 32, crop_colour=2)
    return folder


class Client(httpx.Client):
    """A client of one service on loopback."""

    def __init__(self, port):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._sockets = ExitStack()

    def close(self):
        self._sockets.close()
        super().close()

    def predict(self, model="pedestrian", **request):
        return self.post(f"/v1/models/{model}/predict", **request)

    def connect(self, first_bytes=b""):
        connection = self._sockets.enter_context(
            socket.create_connection(("127.0.0.1", self.port), timeout=20)
        )
        connection.sendall(first_bytes)
        return connection

    def begin(self, length, start=b"", content_type="image/jpeg"):
        """A socket that has sent the head of a predict request and the start of its body."""
        size = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
        head = (
            "POST /v1/models/pedestrian/predict HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Type: {content_type}\r\n{size}\r\n\r\n"
        )
        return self.connect(head.encode() + start)

    def log_lines(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line[:1] == "{"]

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [s.value for s in self.samples() if s.name == name and s.labels == labels]
        return value

    def wait_for(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "It did not happen."
            time.sleep(0.02)

    def wait_for_queue(self, images):
        self.wait_for(lambda: self.metric("dropnet_queued_images") == images)


class Gate:
    """Stands in front of a runner, so that a test decides when a batch runs."""

    def __init__(self, runner):
        self.runner, self.batch_size = runner, runner.batch_size
        self.open = threading.Event()
        self.open.set()
        self.batch_sizes = []
        self.failure = None

    def __call__(self, crops):
        self.batch_sizes.append(len(crops))
        assert self.open.wait(60)
        if self.failure:
            raise self.failure
        return self.runner(crops)


@contextmanager
def _in_thread(
    folders, models=("pedestrian",), threads=1, api_keys=(), detectors=(), port=0, **limits
):
    settings = Settings(
        models=tuple(str(folders / model) for model in models),
        device="cpu",
        threads=threads,
        api_keys=api_keys,
        detectors=tuple(map(str, detectors)),
        limits=Limits(**limits),
    )
    served = ServedModels(settings)
    server = create_server(settings, served)
    model = next(iter(served.by_name.values()))
    gate = Gate(model.pipeline.runner)
    model.pipeline = replace(model.pipeline, runner=gate)
    listener = socket.create_server(("127.0.0.1", port))
    client = Client(listener.getsockname()[1])
    client.model, client.gate, client.server = model, gate, server
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    client.thread = thread
    thread.start()
    try:
        client.wait_for(lambda: server.started)
        yield client
    finally:
        client.gate.open.set()
        client.close()
        server.should_exit = True
        thread.join(60)


@contextmanager
def _as_command(folder, *arguments, **variables):
    log = folder / "serve.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*DROPNET, "serve", "--port", "0", *arguments],
            stderr=output,
            env=os.environ | variables,
        )
    try:
        deadline = time.monotonic() + 120
        while not (address := re.search(r"Listening on http://127.0.0.1:(\d+)\n", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        client = Client(int(address[1]))
        client.process, client.log = process, log
        client.get("/readyz").raise_for_status()
        yield client
        client.close()
    finally:
        process.terminate()
        process.wait(60)
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="session")
def service(tmp_path_factory, folders):
    """`dropnet serve` with two models, and otherwise its defaults."""
    models = "-m", folders / "face", "-m", folders / "pedestrian"
    with _as_command(tmp_path_factory.mktemp("service"), *models) as client:
        yield client


@pytest.fixture
def start_command(tmp_path):
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(_as_command(tmp_path, *given, **named))


@pytest.fixture
def start(folders):
    """Starts one service in this process, with a gate before its first model."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(_in_thread(folders, **options))


@pytest.fixture
def client_of():
    return Client


@pytest.fixture
def collector():
    """An OTLP collector on loopback. `spans` holds (service name, trace id, attributes)."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                service = _texts(group.resource)["service.name"]
                for span in (span for scope in group.scope_spans for span in scope.spans):
                    spans.append((service, span.trace_id.hex(), _texts(span)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = spans, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def _texts(message):
    return {pair.key: pair.value.string_value for pair in message.attributes}
