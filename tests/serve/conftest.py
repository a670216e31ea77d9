import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from support import DROPNET

from dropnet.serve.service import create_service
from dropnet.serve.settings import Limits, Settings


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

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [s.value for s in self.samples() if s.name == name and s.labels == labels]
        return value

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "It did not happen."
            time.sleep(0.02)

    def wait_for_queue(self, images):
        self.wait_for(lambda: self.metric("dropnet_queued_images") == images)


class Gate:
    """Stands in front of a runner, so that a test decides when a batch runs."""

    def __init__(self, runner):
        self.runner = runner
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
def _in_thread(models=("pedestrian",), threads=1, api_key="", **limits):
    settings = Settings(
        models=models, device="cpu", threads=threads, api_key=api_key, limits=Limits(**limits)
    )
    service = create_service(settings)
    server = uvicorn.Server(uvicorn.Config(service.to_asgi(), log_config=None))
    tagger = next(iter(service.inner.models.taggers.values()))
    tagger.runner = Gate(tagger.runner)
    listener = socket.create_server(("127.0.0.1", 0))
    client = Client(listener.getsockname()[1])
    client.tagger, client.gate, client.server = tagger, tagger.runner, server
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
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
        client.process = process
        client.get("/readyz").raise_for_status()
        yield client
        client.close()
    finally:
        process.terminate()
        process.wait(60)
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """`dropnet serve` with its defaults."""
    with _as_command(tmp_path_factory.mktemp("service")) as client:
        yield client


@pytest.fixture
def start_command(tmp_path):
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(_as_command(tmp_path, *given, **named))


@pytest.fixture
def start():
    """Starts a service in this process, with a gate before its first model."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(_in_thread(**options))


@pytest.fixture
def client_of():
    return Client
