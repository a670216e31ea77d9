import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import FIXED_MODEL, PEOPLE, ROOT, changed, figure
from typer.testing import CliRunner

from dropnet import DropnetError, Tagger
from dropnet.cli import app
from dropnet.errors import CheckFailed
from dropnet.export.extend import job
from dropnet.export.extend.graph import Features
from dropnet.export.tensorrt.build import OWN_BATCHES, build_plan
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu
from dropnet.export.tensorrt.views import crop_views
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_library import load_library
from dropnet.scoring.linear_probe import Heads

pytestmark = pytest.mark.slow

WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; from dropnet.cli import main; main()"
SHOES = {"tan": (200, 160, 90), "teal": (0, 160, 160), "pale": (240, 240, 240)}


def person(number, rng):
    """Even numbers wear a yellow vest, and shoes go round by three."""
    pixels = figure(rng.integers(2), rng.integers(2), rng).repeat(2, axis=0)
    if number % 2 == 0:
        pixels[12:36, 6:26] = (240, 240, 0)
    pixels[68:] = list(SHOES.values())[number % 3]
    return pixels


def write_table(folder, name, people=range(90), **columns):
    rows = (",".join([f"{n}.png", *(str(of(n)) for of in columns.values())]) for n in people)
    (folder / name).write_text("\n".join([",".join(["image", *columns]), *rows]))
    return folder / name


def extend(model, table, out, *options):
    arguments = ["extend", "-m", model, "--data", table, "--out", out, *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def vest(number):
    return 1 - number % 2


@pytest.fixture(autouse=True)
def _few_crops(monkeypatch):
    monkeypatch.setattr(job, "_INT8_CROPS", 128)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("vests"), np.random.default_rng(3)
    for number in range(90):
        Image.fromarray(person(number, rng)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def others():
    rng = np.random.default_rng(4)
    return [person(number, rng) for number in range(12)]


@pytest.fixture(scope="module")
def extended(folder):
    coin = np.random.default_rng(0).integers(2, size=90)
    columns = {"vest": vest, "Hat": vest, "coin": coin.item, "rare": lambda n: int(n < 2)}
    table = write_table(folder, "vests.csv", **columns, never=lambda _: 0)
    arguments = ["extend", "-m", FIXED_MODEL, "--data", table, "--out", folder / "extended"]
    command = [sys.executable, "-c", WITHOUT_PYTORCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "stay as they are: hat" in done.stderr and "negative labels: never" in done.stderr
    verdicts = [line.split()[:2] for line in done.stdout.splitlines()[1:4]]
    assert verdicts == [["vest", "usable"], ["coin", "unreliable"], ["rare", "too"]]
    return folder / "extended"


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_new_attributes_follow_the_old_whose_scores_stay(extended, others, precision):
    old, new = (Tagger(model, precision=precision) for model in (FIXED_MODEL, extended))
    assert new.attributes == (*old.attributes, "vest", "coin", "rare")
    for number, (before, after) in enumerate(zip(old.tag(others), new.tag(others), strict=True)):
        assert before.scores.items() <= after.scores.items() and after.vector[:30] == before.vector
        assert ("vest" in after.tags) == vest(number)
    np.testing.assert_array_equal(new.embed(others), old.embed(others))


def test_the_rules_for_thresholds_pass_to_the_new_model(model_copy, folder, tmp_path):
    rules = {"min_thresholds": {"hat": 0.45}, "equal_error_rate": ["female"]}
    table = write_table(folder, "few.csv", range(30), vest=vest)
    assert extend(changed(model_copy, **rules), table, tmp_path / "new").exit_code == 0
    spec = json.loads((tmp_path / "new/spec.json").read_text())
    assert {key: spec[key] for key in rules} == rules


@pytest.mark.parametrize("command", ["extend", "calibrate"])
def test_a_killed_command_leaves_no_crops(command, folder, tmp_path):
    die = "import os, dropnet.export.checks as c; c.CheckedGraphs.add_fp32 = lambda *_: os._exit(9)"
    table = write_table(folder, "killed.csv", range(30), vest=vest, hat=vest)
    arguments = [command, "-m", FIXED_MODEL, "--data", table, "--out", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-c", f"{die}; {WITHOUT_PYTORCH}", *map(str, arguments)],
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert done.returncode == 9
    assert [path for path in tmp_path.rglob("*") if path.stat().st_size > 1000] == []


def test_a_prior_corrects_a_table_of_searched_examples(folder, tmp_path):
    """Half of the table is rare, and the crops say nothing about it."""
    coin = np.random.default_rng(0).permutation(90) % 2
    table = write_table(folder, "searched.csv", rare=coin.item, vest=vest)
    done = extend(FIXED_MODEL, table, tmp_path / "out", "--prior", "rare=5%")
    assert "the table's shares: vest=50.0%." in " ".join(done.output.split())
    rng = np.random.default_rng(9)
    results = Tagger(tmp_path / "out").tag([person(number, rng) for number in range(60)])
    assert np.mean([result.scores["rare"] for result in results]) == pytest.approx(0.05, abs=0.02)
    assert np.mean([result.scores["vest"] for result in results]) == pytest.approx(0.5, abs=0.05)
    assert "unusable" in ModelFolder.open(tmp_path / "out").spec.marks["rare"]
    with pytest.raises(DropnetError, match="no attribute named 'hat'"):
        extend(FIXED_MODEL, table, tmp_path / "other", "--prior", "hat=5%")


def test_a_shared_folder_does_not_tell_which_files_trained_it(
    extended, folder, tmp_path, monkeypatch, caplog
):
    shared, kept = shutil.copytree(extended, tmp_path / "shared"), Path(os.environ["DROPNET_CACHE"])
    assert {path.suffix for path in shared.iterdir()} == {".json", ".md", ".onnx"}
    monkeypatch.setenv("DROPNET_CACHE", str(tmp_path / "another user"))
    arguments = ["eval", "-m", str(shared), "--data", str(folder / "vests.csv")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    source, target = re.search(r"not known here .* copy (\S+) .* to (.+)", caplog.text).groups()
    shutil.copy(kept / source, target)
    with pytest.raises(DropnetError, match="All of these 90 crops trained"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("home", ["~", "file"])
def test_read_only_boxes_without_a_cache_name_the_setting(home, folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DROPNET_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("os.path.expanduser", lambda path: str(path).replace("~", home))
    access = os.access
    monkeypatch.setattr("os.access", lambda path, mode: path != folder and access(path, mode))
    box = {"x1": lambda _: 1, "y1": lambda _: 1, "x2": lambda _: 30, "y2": lambda _: 70}
    with pytest.raises(DropnetError, match="Set DROPNET_CACHE"):
        extend(FIXED_MODEL, write_table(folder, "boxes.csv", **box, vest=vest), tmp_path / "out")


def test_the_folder_tells_of_its_extension_and_knows_its_crops(extended, folder):
    spec = ModelFolder.open(extended).spec
    assert "vest" not in spec.marks and "unreliable" in spec.marks["coin"]
    assert spec.terms == ModelFolder.open(FIXED_MODEL).spec.terms
    assert "extended from small, on 90 crops of vests.csv" in (extended / "README.md").read_text()
    with pytest.raises(DropnetError, match="All of these 90 crops trained"):
        arguments = ["eval", "-m", str(extended), "--data", str(folder / "vests.csv")]
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_it_can_be_extended_again_with_a_group_on_the_same_crops(
    extended, folder, others, tmp_path
):
    table = write_table(folder, "shoes.csv", shoes=lambda n: list(SHOES)[n % 3])
    assert "3 usable" in extend(extended, table, tmp_path).output
    old, new = Tagger(extended), Tagger(tmp_path)
    assert set(new.model.spec.groups["shoes"]) == {f"shoes_{colour}" for colour in SHOES}
    for number, (before, after) in enumerate(zip(old.tag(others), new.tag(others), strict=True)):
        assert before.scores.items() <= after.scores.items()
        assert after.tags == [*before.tags, f"shoes_{list(SHOES)[number % 3]}"]


def test_a_catch_all_category_leaves_the_old_colours_and_needs_colour(model_copy, folder, tmp_path):
    changed(model_copy, needs_colour=["upper_red"])
    table = write_table(folder, "upper.csv", upper=lambda n: "other" if vest(n) else "blue")
    assert "lacks some of those: upper_other" in extend(model_copy, table, tmp_path / "out").output
    old, new = Tagger(model_copy), Tagger(tmp_path / "out")
    pictures = [*PEOPLE, *sorted(folder.glob("?.png"))]
    before, after = old.tag(pictures), new.tag(pictures)
    assert [result.vector for result in before] == [result.vector[:30] for result in after]
    assert any("upper_other" in result.tags for result in after)
    assert new.model.spec.needs_colour == ("upper_red", "upper_other")


def test_a_new_category_joins_a_group_whose_members_are_all_labelled(
    model_copy, folder, others, tmp_path
):
    changed(model_copy, groups={"upper": ["upper_blue"]})
    table = write_table(folder, "upper.csv", upper=lambda n: "lime" if vest(n) else "blue")
    assert "compete for its tag: upper_lime" in extend(model_copy, table, tmp_path / "out").output
    [result] = Tagger(tmp_path / "out", overrides={"upper_blue": 0}).tag(others[:1])
    assert "upper_lime" in result.tags and "upper_blue" not in result.tags


def test_a_new_colour_is_not_called_usable_from_grey_crops(model_copy, folder, tmp_path):
    spec = json.loads((model_copy / "spec.json").read_text()) | {"needs_colour": ["upper_red"]}
    (model_copy / "spec.json").write_text(json.dumps(spec))
    for file in folder.glob("*.png"):
        Image.open(file).convert("L").save(tmp_path / file.name)
    table = write_table(tmp_path, "upper.csv", upper=lambda n: "lime" if vest(n) else "blue")
    assert extend(model_copy, table, tmp_path / "out").exit_code == 0
    assert "unreliable" in ModelFolder.open(tmp_path / "out").spec.marks["upper_lime"]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_engines_that_take_uint8_can_be_built_from_it(extended, folder, precision):
    model = ModelFolder.open(extended)
    gate = Gate(model, crop_views([folder], model.spec.input_size, 90))
    graph = derive_graph(model, precision, gate, print)
    onnx.checker.check_model(graph, full_check=True)
    assert gate.check(on_cpu(graph, precision), precision, [7]).passed
    pytest.importorskip("tensorrt_rtx")
    plan = build_plan(load_library("tensorrt_rtx"), graph.SerializeToString(), "sm86", OWN_BATCHES)
    assert plan[1:4] == b"trt"


def test_weights_are_carried_and_calibrate_still_folds_into_them(tiny_model, folder, tmp_path):
    first, second = tmp_path / "extended", tmp_path / "calibrated"
    extend(tiny_model, write_table(folder, "some.csv", range(50), vest=vest), first)
    assert ModelFolder.open(first).spec.weights == ModelFolder.open(tiny_model).spec.weights
    table = write_table(folder, "rest.csv", range(50, 90), vest=vest, red_top=vest)
    arguments = ["calibrate", "-m", first, "--data", table, "--out", second]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    assert ModelFolder.open(second).spec.weights != ModelFolder.open(first).spec.weights


@pytest.mark.parametrize(("fresh", "judged_on"), [(30, 15), (0, None)])
def test_verdicts_leave_out_crops_that_trained_the_network_if_others_suffice(
    tiny_model, trained_on, tmp_path, fresh, judged_on
):
    old = [row.split(",") for row in trained_on.read_text().splitlines()[1:]]
    rows, rng = (
        [f"{trained_on.with_name(row[0])},{row[2]}" for row in old],
        np.random.default_rng(9),
    )
    for number in range(fresh):
        Image.fromarray(figure(number % 2, 0, rng)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{number % 2}")
    (tmp_path / "warm.csv").write_text("\n".join(["image,warm", *rows]))
    said = extend(tiny_model, tmp_path / "warm.csv", tmp_path / "out").output
    assert "120 of these crops trained the network" in said and ("too kind" in said) == (not fresh)
    positives = judged_on or sum(row[2] == "1" for row in old)
    assert f"| warm | {positives} |" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("broken", ["fp32", "int8"])
def test_a_graph_with_wrong_heads_fails_parity(folder, tmp_path, monkeypatch, broken):
    real, wrong = Features.with_heads, ModelFolder.open(FIXED_MODEL).graph(broken)

    def with_heads(self, graph, heads):
        weaker = Heads(heads.weights / 20, heads.biases / 20, heads.held_out)
        return real(self, graph, weaker if graph == wrong else heads)

    monkeypatch.setattr(Features, "with_heads", with_heads)
    table = write_table(folder, "vest.csv", vest=vest)
    if broken == "fp32":
        with pytest.raises(CheckFailed, match="nothing was written"):
            extend(FIXED_MODEL, table, tmp_path)
    else:
        assert "INT8 is left out" in extend(FIXED_MODEL, table, tmp_path).output
    assert not (tmp_path / "model.int8.onnx").exists()


@pytest.mark.parametrize(
    ("people", "name", "message"),
    [
        (90, "hat", "no new attribute"),
        (12, "vest", "shows 12 people"),
        (90, "is_crop", "nothing but is_crop"),
    ],
)
def test_what_cannot_be_fitted_is_refused(folder, tmp_path, people, name, message):
    with pytest.raises(DropnetError, match=message):
        extend(FIXED_MODEL, write_table(folder, "bad.csv", range(people), **{name: vest}), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_guides_commands_run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dropnet.export.recalibrate.job._INT8_CROPS", 128)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ext*"))
    shutil.copytree(PEOPLE[0].parent, "my-crops")
    write_table(
        tmp_path, "vests.csv", hi_vis=vest, helmet=lambda n: ("white", "red", "none")[n % 3]
    )
    for name in ("labels.csv", "test.csv"):
        write_table(tmp_path, name, backpack=vest)
    guide = (ROOT / "docs/guide/adapting.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^dropnet (?!train|export)(.*)", guide, re.MULTILINE)
    assert len(commands) == 6
    for command in commands:
        words = [str(FIXED_MODEL) if word == "pedestrian" else word for word in command.split()]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, (command, done.output)
    assert Tagger("with-vests").model.spec.groups["helmet"] == ("helmet_red", "helmet_white")


def test_the_card_warns_of_weights_from_an_older_folder_that_can_saturate(extended):
    assert '"session.x64quantprecision", "1"' in (extended / "README.md").read_text("utf-8")
