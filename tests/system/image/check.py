"""`make image-check`: builds the CPU images and a bento's, and uses each as an operator would."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from PIL import Image
from scenes import conftest as scenes
from support import FACES, FIXED_MODEL, PEOPLE, ROOT, dropnet
from system.image.engines import ENGINES, output_of

from dropnet import Tagger
from dropnet.model.shipped_files import shipped_models

yolox = scenes.yolox

KEY = secrets.token_hex(24)
OWN_FILES = ["--env=DROPNET_MODELS=/models/shop", "--env=DROPNET_DETECTORS=/models/people.onnx"]
# The image may have newer decoders and INT8 kernels than this environment.
TOLERANCE = 0.05
# What dropnet and its libraries may add to the base. With pyarrow, they would be far above it.
MAX_MEGABYTES = 550


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    engine = ENGINES[os.environ["ENGINE"]](tmp_path_factory.mktemp("engine"))
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def mounted(tmp_path_factory, yolox):
    """One's own model and detector, a crop, and a frame in which that detector finds one person."""
    folder = tmp_path_factory.mktemp("mounted")
    shutil.copytree(FIXED_MODEL, folder / "shop")
    shutil.copy(yolox, folder / "people.onnx")
    shutil.copy(PEOPLE[0], folder / "crop.jpg")
    frame = Image.new("RGB", (256, 256))
    frame.paste((255, 0, 0), (96, 96, 128, 128))
    frame.save(folder / "frame.png")
    (folder / "empty").mkdir()
    output_of("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture(scope="session")
def expected(mounted):
    """The records of the crop and of the frame, from outside any image."""
    frame = [mounted / "frame.png", "--detect", "--detector", mounted / "people.onnx"]
    return [
        json.loads(dropnet("tag", *what, "-m", mounted / "shop", check=True).stdout)
        for what in ([mounted / "crop.jpg"], frame)
    ]


class Built:
    """An image, run as its own user. As under Kubernetes, /models and /cache are read-only."""

    def __init__(self, engine, mounted, name, file, context, *options):
        self.engine, self.name = engine, f"dropnet-check-{name}"
        engine.build(self.name, file, context, *options)
        self.config = engine.config(self.name)
        self.mounts = [f"--volume={mounted}:/models:ro", f"--volume={mounted}/empty:/cache:ro"]

    def command(self, *words, options=()):
        return self.engine.command(self.name, [*self.mounts, *options], *words)

    def python(self, program):
        return output_of(*self.command("python", "-c", program))

    def dropnet(self, line):
        command = self.command(*self.config["Entrypoint"], *line.split())
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    @contextmanager
    def serving(self, log, *options):
        """Runs the image's own command, but on a free port of loopback."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        words = [*self.config["Entrypoint"], *(self.config.get("Cmd") or ["--host", "0.0.0.0"])]
        words[words.index("0.0.0.0")] = "127.0.0.1"
        options = [f"--env=DROPNET_API_KEY={KEY}", *options]
        command = self.command(*words, "--port", port, options=options)
        with log.open("w") as file:
            server = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        try:
            deadline = time.monotonic() + 300
            while not is_ready(client):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield client
        finally:
            client.close()
            stop(server)


def is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/readyz").is_success


def stop(server):
    """Ends the engine's process and all that it started."""
    processes = [] if server.poll() is not None else [*server.children(recursive=True), server]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(processes, timeout=60)[1]:
        process.kill()


def ask(client, path, file=None):
    content, key = file and file.read_bytes(), {"Authorization": f"Bearer {KEY}"}
    answer = client.request("POST" if file else "GET", path, content=content, headers=key)
    assert answer.is_success, answer.text
    return answer.json()


def assert_alike(records, expected):
    assert [record.get("box") for record in records] == [None, expected[1]["box"]]
    for record, native in zip(records, expected, strict=True):
        assert record["scores"] == pytest.approx(native["scores"], abs=TOLERANCE)


def assert_serves(client, names):
    assert [model["name"] for model in ask(client, "/v1/models")["models"]] == names
    for name in names:
        tagger = Tagger(name)
        crop = (FACES if tagger.model.spec.subject == "face" else PEOPLE)[0]
        (record,) = ask(client, f"/v1/models/{name}/predict", crop)["results"]
        assert record["scores"] == pytest.approx(tagger.tag([crop])[0].scores, abs=TOLERANCE)


@pytest.fixture(scope="session")
def cpu(engine, mounted):
    return Built(engine, mounted, "cpu", ROOT / "Dockerfile", ROOT, "--target=cpu")


@pytest.fixture(scope="session")
def open_only(engine, mounted):
    """It also keeps Parquet, which saves a third build."""
    options = ["--target=cpu", "--build-arg=DROPNET_OPEN_ONLY=1", "--build-arg=PARQUET=1"]
    return Built(engine, mounted, "open", ROOT / "Dockerfile", ROOT, *options)


@pytest.fixture(scope="session")
def bento(engine, mounted, tmp_path_factory):
    home = tmp_path_factory.mktemp("bento")
    source = shutil.copytree(
        ROOT / "serve", home / "serve", ignore=shutil.ignore_patterns("wheels")
    )
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source / "wheels", ROOT)
    python = ["env", f"BENTOML_HOME={home}", "BENTOML_DO_NOT_TRACK=true", sys.executable]
    output_of(*python, "-m", "bentoml", "build", "--version=1", cwd=source)
    folder = home / "bentos/dropnet/1"
    return Built(engine, mounted, "bento", folder / "env/docker/Dockerfile", folder)


def test_it_runs_as_its_own_user_with_no_writable_home(cpu):
    program = "import os; print(os.getuid(), os.access(os.path.expanduser('~'), os.W_OK))"
    assert cpu.python(program) == "10001 False"


def test_it_stays_small(cpu):
    folder = cpu.python("import sysconfig; print(sysconfig.get_path('platlib'))")
    megabytes = int(output_of(*cpu.command("du", "-sb", folder)).split()[0]) / 1e6
    print(f"The packages take {megabytes:.0f} MB.")
    assert megabytes < MAX_MEGABYTES


def test_its_command_tags_a_crop_and_a_frame(cpu, expected):
    lines = ["/models/crop.jpg", "/models/frame.png --detect --detector /models/people.onnx"]
    runs = [cpu.dropnet(f"tag {line} -m /models/shop") for line in lines]
    assert [done.stderr for done in runs if done.returncode] == []
    assert_alike([json.loads(done.stdout) for done in runs], expected)


def test_it_serves_the_shipped_models_when_none_is_named(cpu, tmp_path):
    """Compose and Kubernetes pass these variables empty."""
    empty = ["--env=DROPNET_MODELS=", "--env=DROPNET_DETECTORS="]
    with cpu.serving(tmp_path / "log", *empty) as client:
        assert_serves(client, shipped_models())
        _, *probe = cpu.config["Healthcheck"]["Test"]
        probe = cpu.command(*(word.replace("3000", str(client.base_url.port)) for word in probe))
        output_of(*probe)
    assert "ConnectionRefusedError" in subprocess.run(probe, capture_output=True, text=True).stderr


@pytest.mark.parametrize("image", ["cpu", "bento"])
def test_it_serves_a_mounted_model_and_detector(image, request, mounted, expected, tmp_path):
    with request.getfixturevalue(image).serving(tmp_path / "log", *OWN_FILES) as client:
        assert client.get("/v1/models").status_code == 401
        crop = ask(client, "/v1/models/shop/predict", mounted / "crop.jpg")
        frame = ask(client, "/v1/models/shop/predict?detect=true", mounted / "frame.png")
    assert_alike(crop["results"] + frame["results"], expected)


def test_the_bento_serves_the_shipped_models(bento, tmp_path):
    with bento.serving(tmp_path / "log") as client:
        assert_serves(client, shipped_models())


def test_the_open_image_holds_and_serves_only_the_open_models(open_only, tmp_path):
    # The whole image is searched, since a stray copy would be passed on too.
    search = ["find", "/", "-xdev", "-path", "*/models/*/spec.json", "-not", "-path", "/models/*"]
    found = output_of(*open_only.command(*search, options=["--user=0"])).split()
    assert sorted(path.split("/")[-2] for path in found) == ["face-open", "pedestrian-open"]
    with open_only.serving(tmp_path / "log") as client:
        assert_serves(client, [name for name in shipped_models() if name.endswith("-open")])


def test_only_parquet_needs_its_build_argument(cpu, open_only):
    line = "tag /models/crop.jpg -m /models/shop -o /tmp/tags"
    assert cpu.dropnet(f"{line}.csv").returncode == 0
    refused = cpu.dropnet(f"{line}.parquet")
    assert refused.returncode == 2 and "--build-arg PARQUET=1" in refused.stderr
    assert open_only.dropnet(f"{line}.parquet").returncode == 0
