"""A large model's first use, with a tiny tower on a stand-in for the hub."""

import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper
from support import DROPNET, FIXED_MODEL, PEOPLE, changed, dropnet

from dropnet.cluster.driver import _files_of
from dropnet.export.model_files import GRAPH_FILES
from dropnet.files import sha256
from dropnet.model import shipped_files, tower
from dropnet.model.shipped_files import PARTS_FILE
from dropnet.model_folder import ModelFolder


class Hub(BaseHTTPRequestHandler):
    """Serves the tower at its pinned address. While `flowing` is clear, it stops halfway."""

    def do_HEAD(self):
        self.server.requests.append(self.command)
        pinned = f"/{tower.REPOSITORY}/resolve/{tower.REVISION}/{tower.TOWER_FILE}"
        self.send_response(200 if self.path == pinned else 404)
        self.send_header("X-Repo-Commit", tower.REVISION)
        self.send_header("ETag", sha256(self.server.content))
        self.send_header("Content-Length", str(len(self.server.content) * (self.path == pinned)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.path.endswith(tower.TOWER_FILE):
            self.server.downloads += 1
            half = len(self.server.content) // 2
            self.wfile.write(self.server.content[:half])
            self.server.halfway.set()
            self.server.flowing.wait()
            self.wfile.write(self.server.content[half:])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """An ordinary model in `whole`, the same as it would ship in `tiny-large`, and its tower."""
    root = tmp_path_factory.mktemp("tower")
    model = onnx.load(FIXED_MODEL / "model.onnx")
    kernels = [t for t in model.graph.initializer if len(t.dims) == 4 and np.prod(t.dims) > 500]
    weights = {t.name: numpy_helper.to_array(t) for t in kernels}
    first, second, third = kernels[:3]
    rng, shape = np.random.default_rng(0), weights[first.name].shape
    up, down = (rng.integers(-15, 16, s, np.int8) for s in ((shape[0], 4), (4, np.prod(shape[1:]))))
    adapter = {
        f"{first.name}.up": up,
        f"{first.name}.down": down,
        f"{first.name}.rows": np.full(len(up), 2**-7, np.float16),
        f"{first.name}.columns": np.full(down.shape[1], 2**-8, np.float16),
        second.name: weights[second.name].astype(np.float16),
    }
    change = (up.astype(float) @ down / 2**15).reshape(shape)
    for tensor, values in ((first, weights[first.name] + change), (second, adapter[second.name])):
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    weights[third.name] = weights[third.name].T.copy()
    weights["matrix"] = matrix = rng.normal(size=(24, 40)).astype(np.float32)
    safetensors.numpy.save_file(
        {f"visual.trunk.{k}": v for k, v in weights.items()}, root / "tower"
    )

    graphs, whole = {"fp32": model.SerializeToString()}, root / "whole"
    model.graph.initializer.extend(map(numpy_helper.from_array, tower.in_8_bits(matrix.T), "ws"))
    graphs["int8"] = model.SerializeToString()
    whole.mkdir()
    shutil.copy(FIXED_MODEL / "spec.json", whole)
    files = {k: {"name": GRAPH_FILES[k], "sha256": sha256(graph)} for k, graph in graphs.items()}
    changed(whole, files=files, weights=None)
    parts = tower.without_tower(graphs, root / "tower", adapter, weights)
    (shutil.copytree(whole, root / "tiny-large") / PARTS_FILE).write_bytes(parts)
    for precision, graph in graphs.items():
        (whole / GRAPH_FILES[precision]).write_bytes(graph)
    return root


@pytest.fixture
def hub(made, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.content, server.requests, server.downloads = (made / "tower").read_bytes(), [], 0
    server.halfway, server.flowing = threading.Event(), threading.Event()
    server.flowing.set()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("DROPNET_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server
        server.flowing.set()
        server.shutdown()


def tag(model):
    return dropnet("tag", PEOPLE[0], "-m", model)


def start_tagging(model):
    return subprocess.Popen([*DROPNET, "tag", PEOPLE[0], "-m", model], stdout=subprocess.PIPE)


def built_folder():
    [folder] = Path(os.environ["DROPNET_CACHE"]).glob("models/*/tiny-large")
    return folder


def test_the_tower_does_not_ship(made):
    parts = np.load(made / "tiny-large" / PARTS_FILE)
    tensors = safetensors.numpy.load_file(made / "tower")
    outputs, inputs = tensors.pop("visual.trunk.matrix").shape
    kernels = sum(each.nbytes for each in tensors.values())
    for precision, cut in {"fp32": kernels, "int8": kernels + outputs * (inputs + 4)}.items():
        whole = (made / "whole" / GRAPH_FILES[precision]).read_bytes()
        assert len(whole) - len(parts[f"{precision}_graph"]) == cut


def test_the_first_use_builds_an_ordinary_folder_without_pytorch(made, hub, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    first = tag(made / "tiny-large")
    imported = {line.rpartition("|")[2].strip() for line in first.stderr.splitlines()}
    assert "safetensors" in imported and not imported & {"torch", "onnx"}
    assert "Downloading timm/ViT-B-16-SigLIP2" in first.stderr
    assert json.loads(first.stdout)["tags"] and first.stdout == tag(made / "whole").stdout
    files = {file.name: file.read_bytes() for file in built_folder().iterdir()}
    assert files == {file.name: file.read_bytes() for file in (made / "whole").iterdir()}

    hub.requests.clear()
    shutil.rmtree(os.environ["HF_HOME"])
    assert tag(made / "tiny-large").stdout == first.stdout and not hub.requests
    assert _files_of(ModelFolder.open(made / "tiny-large")) == files  # what a cluster gets


def test_a_damaged_cache_is_built_again_without_a_download(made, hub):
    first = tag(made / "tiny-large")
    (built_folder() / "model.int8.onnx").write_bytes(b"damaged")
    hub.requests.clear()
    assert tag(made / "tiny-large").stdout == first.stdout != "" and not hub.requests


def test_a_process_takes_over_from_one_that_is_killed_and_a_third_waits(made, hub):
    hub.flowing.clear()
    with start_tagging(made / "tiny-large") as killed:
        assert hub.halfway.wait(120)
        others = [start_tagging(made / "tiny-large") for _ in range(2)]
        killed.kill()
    hub.flowing.set()
    expected = tag(made / "whole").stdout
    assert [each.communicate(timeout=120)[0].decode() for each in others] == [expected] * 2
    assert hub.downloads == 2


def test_another_tower_is_refused(made, hub):
    hub.content = hub.content[:-1] + b"?"
    done = tag(made / "tiny-large")
    assert done.returncode == 2 and "is not the tower that this model was made for" in done.stderr
    assert not [*built_folder().iterdir()]


def test_a_hub_without_the_file_gives_advice(made, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", os.environ["HF_ENDPOINT"] + "/elsewhere")
    done = tag(made / "tiny-large")
    assert done.returncode == 2 and "copy the folder that it builds there" in done.stderr


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_damaged_parts_are_refused_before_any_download(made, hub, tmp_path, length):
    parts = shutil.copytree(made / "tiny-large", tmp_path / "tiny-large") / PARTS_FILE
    parts.write_bytes(parts.read_bytes()[:length])
    done = tag(parts.parent)
    assert done.returncode == 2 and "is damaged" in done.stderr and not hub.requests


def test_parts_of_another_graph_are_refused(made, hub, tmp_path):
    folder = shutil.copytree(made / "tiny-large", tmp_path / "tiny-large")
    done = tag(changed(folder, files={"fp32": {"name": "model.onnx", "sha256": "0" * 64}}))
    assert done.returncode == 2 and "is damaged or was replaced" in done.stderr


def test_nothing_downloads_it_unasked(made, hub, monkeypatch):
    done = dropnet("info", made / "tiny-large")
    assert done.returncode == 0 and "Its first use downloads" in done.stdout and not hub.requests
    monkeypatch.setattr(shipped_files, "MODELS", made)
    assert shipped_files.shipped_models() == ["whole"]
    assert shipped_files.shipped_models(large=True) == ["tiny-large", "whole"]
