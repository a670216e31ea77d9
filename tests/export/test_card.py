import dataclasses
import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from rich.progress import Progress
from support import figure
from typer.testing import CliRunner

from dropnet import DropnetError, Tagger
from dropnet.cli import app
from dropnet.export.card import about_in, model_card
from dropnet.export.job import export_run
from dropnet.export.recalibrate.job import calibrate_model
from dropnet.model.spec import DataSource
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.runs.run_folder import read_samples, write_samples


def rewrite(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def info(model):
    return " ".join(CliRunner().invoke(app, ["info", str(model)]).output.split())


def test_export_takes_marks_settings_and_licences_from_the_run(tiny_run, tmp_path):
    run, model = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "model"
    settings = {"needs_colour": ["red_top"], "trim_padding": True, "tags_per_positive": 1.5}
    settings |= {"equal_error_rate": ["red_top"], "min_thresholds": {"red_top": 0.1}}
    rewrite(run / "run.json", lambda run: run["recipe"].update(settings, subjective=["red_top"]))
    rewrite(run / "run.json", lambda run: run["provenance"].update(pretrained=True))
    samples = read_samples(run)  # One person with each pair of labels is too few for a verdict.
    labels = samples.validation_labels
    people = (labels @ [1, 2]).astype(int)
    write_samples(run, dataclasses.replace(samples, validation_people=people))
    export_run(run, model, print)
    spec, card = json.loads((model / "spec.json").read_text()), (model / "README.md").read_text()
    assert spec["marks"] == {
        "red_top": ["subjective", "unreliable"],
        "green_bottom": ["unreliable"],
    }
    assert {key: spec[key] for key in settings} == settings and spec["crop_attribute"] is None
    grey = np.full((1, 32, 32, 3), 90, np.uint8)
    for precision in ("fp32", "int8"):
        assert CpuRunner(ModelFolder.open(model).graph(precision), precision)(grey)[0, 0] == 0
    assert "| too few labels | subjective, unreliable |\n| green_bottom |" in card
    assert "backbone's pretrained weights is apache-2.0" in card
    assert "red_top subjective, unreliable" in info(model) and "opinions" in info(model)


def test_is_crop_takes_no_mark_and_an_inherited_attribute_keeps_its_own(tiny_run, tmp_path):
    run, model = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "model"
    (run / "run.json").write_text((run / "run.json").read_text().replace("green_bottom", "is_crop"))
    rewrite(run / "run.json", lambda run: run.update(inherited={"red_top": ["unusable"]}))
    spec, rng = export_run(run, model, print), np.random.default_rng(0)
    assert (spec.crop_attribute, spec.marks) == ("is_crop", {"red_top": ("unusable",)})
    green, other = Tagger(model).tag([figure(1, 1, rng), figure(1, 0, rng)])
    assert (green.tags, green.vector, other.withheld.code) == ([], [1, 1], "not_a_crop")


def test_calibrate_renews_only_the_marks_that_it_can_judge_and_drops_the_test_figures(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("dropnet.export.recalibrate.job._INT8_CROPS", 128)
    old, new = shutil.copytree(tiny_model, tmp_path / "old"), tmp_path / "new"
    marks = {"red_top": ["subjective", "unreliable"], "green_bottom": ["unreliable", "unusable"]}
    rewrite(old / "spec.json", lambda spec: spec.update(marks=marks))
    with (old / "README.md").open("a") as card:
        card.write("\n## Measured on test sets\n\nA figure of the old weights.\n")
    rows, rng = ["image,red_top,green_bottom"], np.random.default_rng(5)
    for who in range(40):
        Image.fromarray(figure(who % 2, who < 3, rng)).save(tmp_path / f"{who}.png")
        rows.append(f"{who}.png,{who % 2},{int(who < 3)}")
    (tmp_path / "red.csv").write_text("\n".join(rows))
    calibrate_model(ModelFolder.open(old), [tmp_path / "red.csv"], {}, new, Progress(), print)
    assert json.loads((new / "spec.json").read_text())["marks"] == marks | {
        "red_top": ["subjective"]
    }
    assert "old weights" not in (new / "README.md").read_text()


def test_test_figures_are_no_part_of_the_trainers_text(tmp_path):
    (tmp_path / "README.md").write_text("# a\n\nMine.\n\n## Measured on test sets\n\n9\n\n## Terms")
    assert about_in(tmp_path) == "Mine."


def test_a_folder_without_marks_opens_and_a_mark_on_no_attribute_is_refused(model_copy):
    rewrite(model_copy / "spec.json", lambda spec: spec.pop("marks", None))
    assert "backpack" in info(model_copy) and "unreliable" not in info(model_copy)
    rewrite(model_copy / "spec.json", lambda spec: spec.update(marks={"cap": ["subjective"]}))
    with pytest.raises(DropnetError, match="marks 'cap', which is no attribute"):
        ModelFolder.open(model_copy)


@pytest.mark.parametrize(("output", "fate"), [(None, "not rejected"), ("hat", "when hat is below")])
def test_the_card_and_info_tell_of_the_subject_and_of_other_pictures(model_copy, output, fate):
    rewrite(
        model_copy / "spec.json", lambda spec: spec.update(subject="face", crop_attribute=output)
    )
    card = card_of(ModelFolder.open(model_copy).spec)
    assert "a crop of one face" in card and fate in card
    assert "Subject: face" in info(model_copy) and fate in info(model_copy)


def test_the_card_tells_of_a_teacher_and_of_model_labelled_crops(tagger):
    def card(teacher, crops):
        spec = tagger.model.spec
        trained = replace(spec.provenance, teacher=teacher, unlabelled_crops=crops)
        return card_of(replace(spec, provenance=trained))

    assert "`resnet50`, by knowledge distillation. 1,200 more crops were model-labelled" in card(
        "resnet50", 1200
    )
    assert "model-labelled" not in card("resnet50", 0)
    assert "teacher" not in card("", 0)


def test_the_card_says_when_labels_were_model_labelled(tagger):
    spec = tagger.model.spec
    trained = replace(spec.provenance, data=(DataSource("mine.csv", "", "", "SigLIP 2"),))
    card = card_of(replace(spec, provenance=trained))
    assert "| mine.csv | model-labelled by SigLIP 2 |" in card and "and not accuracy" in card
    assert "not accuracy" not in card_of(spec)


def card_of(spec):
    return model_card("name", "", [], "", spec)
