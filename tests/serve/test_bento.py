import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest
from support import PEOPLE, ROOT

BENTOML = [sys.executable, "-m", "bentoml"]


def test_a_bento_holds_no_stray_file_and_tags_a_crop_outside_the_checkout(
    tmp_path, client_of, tagger
):
    source = shutil.copytree(ROOT / "serve", tmp_path / "serve")
    shutil.rmtree(source / "wheels", ignore_errors=True)
    (source / ".env").write_text("DROPNET_API_KEY=not-for-the-bento")
    variables = os.environ | {"BENTOML_HOME": str(tmp_path), "BENTOML_DO_NOT_TRACK": "true"}
    build_wheel = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d"]
    subprocess.run([*build_wheel, source / "wheels"], cwd=ROOT, check=True)
    subprocess.run([*BENTOML, "build", "--version", "1"], cwd=source, env=variables, check=True)
    shutil.rmtree(source)

    bento = tmp_path / "bentos/dropnet/1"
    (wheel,) = bento.glob("src/wheels/*")
    packed = {path.name for path in bento.glob("src/**/*") if path.is_file()}
    assert packed == {"bentofile.yaml", "service.py", wheel.name}
    requirements = (bento / "env/python/requirements.txt").read_text()
    assert f"./wheels/{wheel.name}" in requirements and "dropnet[serve]" in requirements

    # The bento's own wheel comes before the checkout on the path.
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    variables |= {"PYTHONPATH": str(tmp_path / "installed"), "DROPNET_HEAD_SECONDS": "1"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*BENTOML, "serve", "dropnet:1", "--port", str(port)]
    server = subprocess.Popen(command, cwd=tmp_path, env=variables)
    client = client_of(port)

    def is_ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/readyz").is_success

    try:
        client.wait_for(is_ready)
        (record,) = client.predict(content=PEOPLE[0].read_bytes()).json()["results"]
        assert record["scores"] == pytest.approx(tagger.tag(PEOPLE[:1])[0].scores, abs=2e-5)
        assert client.get("/").is_success
        sockets = psutil.Process(server.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        with suppress(ConnectionResetError):
            assert client.connect(b"GET /").recv(1) == b""  # A slow head is dropped here too.
    finally:
        client.close()
        server.terminate()
        server.wait(60)
