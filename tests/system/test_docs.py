import importlib
import json
import re
import shlex
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import av
import msgspec
import numpy as np
import pytest
import typer
import xlsxwriter
from markdown_it import MarkdownIt
from PIL import Image
from support import DROPNET, FACES, PEOPLE, ROOT
from typer.testing import CliRunner

from dropnet.cli import app
from dropnet.images.boxes import Detections
from dropnet.scenes.detectors import Detector, Framing
from dropnet.train.recipe import Recipe

PAGES = [
    str(page.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "export/*.md", "examples/*.md", "models/*/*.md")
    for page in sorted(ROOT.glob(pattern))
]
CHEAP_PAGES = [
    "README.md",
    *(
        f"docs/guide/{name}.md"
        for name in ("audit", "boxes", "detection", "search", "training", "video")
    ),
    "docs/guide/counting-and-converting.md",
    "export/triton.md",
]
PYTHON_PAGES = [
    "README.md",
    "docs/guide/tagging.md",
    "docs/guide/training.md",
    "docs/reference/python.md",
]
# The command may also follow torchrun, or the image's name after docker run.
COMMAND = re.compile(r"(?:^dropnet|-m dropnet|^docker run .* dropnet(?::gpu)?) +([^|>]+)")


def tokens_of(page):
    blocks = MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_lines(page):
    blocks = (token for token in tokens_of(page) if token.type in ("fence", "code_block"))
    return [line for block in blocks for line in block.content.replace("\\\n", "").splitlines()]


def commands_in(lines):
    found = filter(None, map(COMMAND.search, lines))
    return [shlex.split(match[1], comments=True) for match in found]


def parse(words, *, whole):
    """A mention need not be whole: it may lack arguments, and its last option's value."""
    group = typer.main.get_command(app)
    name, *arguments = words
    if name.startswith("-"):
        flags = [flag for option in group.params for flag in option.opts]
        assert name in flags + group.context_settings["help_option_names"]
        return
    assert name in group.commands, f"There is no command {name}."
    command = group.commands[name]
    if whole and "--help" not in arguments:
        command.make_context(name, arguments)
    else:
        arguments = [word.strip("[].") for word in arguments]
        command.make_parser(typer.Context(command)).parse_args([*arguments, "VALUE"])


@pytest.mark.parametrize("page", PAGES)
def test_every_command_is_one_that_dropnet_takes(page):
    for words in commands_in(code_lines(page)):
        parse(words, whole=not any(word.startswith("[") for word in words))
    for words in commands_in(t.content for t in tokens_of(page) if t.type == "code_inline"):
        parse(words, whole=False)


@pytest.mark.parametrize(
    ("line", "whole", "cause"),
    [
        ("dropnet sort crops", False, "no command sort"),
        ("dropnet tag PATH... [--quick]", False, "No such option"),
        ("torchrun -m dropnet train --data a --out b --quick", True, "No such option"),
        ("docker run --gpus all dropnet:gpu engine", True, "Missing"),
    ],
)
def test_a_wrong_command_is_noticed(line, whole, cause):
    (words,) = commands_in([line])
    with pytest.raises(Exception, match=cause):
        parse(words, whole=whole)


@pytest.fixture
def _users_folder(tmp_path, monkeypatch, figures):
    """Holds the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    for folder in ("my-crops", "crops", "frames"):
        shutil.copytree(PEOPLE[0].parent, folder)
    shutil.copytree(FACES[0].parent, "photos")
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(PEOPLE[0], "a.jpg")
    shutil.copy(PEOPLE[1], "b.jpg")
    frame = Image.open(PEOPLE[0]).resize((320, 240))
    frame.save("frame.jpg")
    with av.open("clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 10, width=frame.width, height=frame.height)
        for picture in [*(av.VideoFrame.from_image(frame) for _ in range(5)), None]:
            file.mux(stream.encode(picture))
    boxes = {
        "images": [{"id": 1, "file_name": PEOPLE[0].name}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [2, 2, 38, 78]}],
    }
    Path("detections.json").write_text(json.dumps(boxes))

    header, *rows = figures.read_text().splitlines()
    lines = [header, *(f"{figures.parent}/{row}" for row in rows)]
    Path("test.csv").write_text("\n".join(lines))
    with xlsxwriter.Workbook("labels.xlsx") as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(lines):
            sheet.write_row(number, 0, line.split(","))


def whole_picture_detector(subject, where=None, **_):
    """Stands in for the default detectors, which would be downloaded."""

    def network(pixels, min_confidence, part=None):
        return Detections(np.array([[0, 0, *pixels.shape[1::-1]]], float), np.array([0.9]))

    return Detector(subject, network, "0" * 64, 0.5, Framing(margin=0))


def values_after(words, *options):
    return [value for option, value in pairwise(words) if option in options]


@pytest.mark.parametrize("page", CHEAP_PAGES)
@pytest.mark.usefixtures("_users_folder")
def test_the_commands_run_in_their_order(page, figures, tiny_run, tiny_model, monkeypatch):
    monkeypatch.setattr("dropnet.scenes.scene.open_detector", whole_picture_detector)
    monkeypatch.setattr("dropnet.train.cpu.keep_freed_memory", lambda: None)
    # These take seconds, and the fixtures have run them. Only the README trains again.
    made_before = {"export": tiny_model} | ({} if page == "README.md" else {"train": tiny_run})
    ran = 0
    for words in commands_in(code_lines(page)):
        if words[0] in ("engine", "serve") or "--engine" in words or "://" in words[1]:
            continue  # These need a GPU or a camera, and the service has the next test.
        outputs = values_after(words, "-o", "--out", "--annotate")
        if words[0] in made_before:
            shutil.copytree(made_before[words[0]], *outputs, dirs_exist_ok=True)
            continue
        if words[0] == "train":  # The default recipe would download its backbone.
            words += [str(figures.with_name("recipe.toml")), "--epochs", "2"]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, (words, done.output)
        assert all(map(Path.exists, map(Path, outputs))), words
        ran += 1
    assert ran


@pytest.mark.usefixtures("_users_folder")
def test_the_readmes_service_answers_every_curl_line():
    (words, *_) = (w for w in commands_in(code_lines("README.md")) if w[0] == "serve")
    lines = [*code_lines("README.md"), *code_lines("docs/guide/serving.md")]
    script = "\n".join(line for line in lines if line.startswith(("URL=", "curl ")))
    command = [*DROPNET, *words, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split("//")[1] for line in server.stderr if "Listening" in line)
            script = script.replace("127.0.0.1:3000", address.strip())
            script = script.replace("curl ", "curl --noproxy '*' --fail ")
            answers = subprocess.check_output(["sh", "-ec", script], text=True, timeout=120)
        finally:
            server.terminate()
    assert answers.count('"results"') == script.count("curl ") > 0
    assert '"error"' not in answers


@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_the_python_examples_run(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out


def recipe_keys(section):
    for key in msgspec.structs.fields(section):
        yield key.encode_name
        if isinstance(key.default, msgspec.Struct):
            yield from recipe_keys(type(key.default))


def test_every_recipe_key_is_in_the_default_file_and_in_the_reference():
    default = (ROOT / "train/default.toml").read_text(encoding="utf-8")
    explained = re.findall(r"^(?:# )?\[?(\w+)(?: = |\]$)", default, re.MULTILINE)
    mentions = (t.content for t in tokens_of("docs/reference/recipe.md") if t.type == "code_inline")
    keys = set(recipe_keys(Recipe))
    assert keys == set(explained)
    assert keys - {mention.strip("[]") for mention in mentions} == set()


@pytest.mark.parametrize("page", ["docs/guide/training.md", "docs/reference/recipe.md"])
def test_the_example_recipes_are_valid(page):
    examples = [token.content for token in tokens_of(page) if token.info == "toml"]
    assert examples
    for example in examples:
        assert msgspec.toml.decode(example, type=Recipe) != Recipe()


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    headings = (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open")
    titles = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = filter(None, (t.attrGet("href") or t.attrGet("src") for t in tokens_of(page)))
    own = [link for link in links if not link.startswith(("http:", "https:"))]
    assert [link for link in own if not leads_somewhere(link)] == []


def test_the_studys_tables_are_those_of_its_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/study")
    tables = importlib.import_module("tables")
    page = tables.PAGE.read_text(encoding="utf-8")
    assert tables.with_tables(page, json.loads(tables.RESULTS.read_text())) == page
    assert tables.with_tables(page, {}) != page
