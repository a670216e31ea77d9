"""Teachers, unlabelled crops, and pictures that are no crop."""

import shutil

import cv2
import numpy as np
import pytest
from support import PEOPLE, TINY_RECIPE, dropnet, figure
from train.training import kill_when, run_text, save, scored_labels

from dropnet import DropnetError, Tagger
from dropnet.arrays import InputSize
from dropnet.data import read_data_set
from dropnet.data.unlabelled import flat
from dropnet.runs.inputs import choose_inputs
from dropnet.runs.plan import plan
from dropnet.runs.run_folder import read_run
from dropnet.runs.weights import read_network
from dropnet.train import loop
from dropnet.train.recipe import Augmentation, Recipe

pytestmark = pytest.mark.slow

STUDENT = TINY_RECIPE + "distillation = { views = 512 }\n"
TEACHER = """
[teacher]
backbone = "test_resnet"
pretrained = false
epochs = 6
batch_size = 16
optimiser = { learning_rate = 0.01 }
augmentation = { erase = 0, noise = 0 }
"""


def patchwork(rng):
    return rng.integers(0, 256, (10, 8, 1), np.uint8).repeat(4, 0).repeat(4, 1).repeat(3, 2)


def knows_the_figures(folder):
    rng, labels = np.random.default_rng(1), [(0, 0), (0, 1), (1, 0), (1, 1)] * 4
    crops = np.stack([figure(*row, rng)[4:36] for row in labels])
    return np.array_equal(read_network(folder, read_run(folder)).predict(crops) > 0, labels)


def test_a_student_learns_what_only_its_larger_teacher_was_told(figures, tmp_path):
    rng = np.random.default_rng(1)
    extra = save(tmp_path / "extra", [figure(n % 2, n // 2 % 2, rng) for n in range(8)])
    text = STUDENT.replace("views", "labels = 0, views") + TEACHER
    text += "input_size = { height = 48, width = 40 }\nstandardise_features = true"
    done = run_text(text, figures, tmp_path / "run", unlabelled=[extra])
    assert (done.provenance.teacher, done.provenance.unlabelled_crops) == ("test_resnet", 8)
    [teacher] = (tmp_path / "run/teacher").iterdir()
    assert (read_run(teacher).input_size, done.input_size) == (InputSize(48, 40), InputSize(32, 32))
    assert knows_the_figures(tmp_path / "run")


def test_a_finished_run_teaches(figures, tiny_run, tmp_path):
    text = STUDENT.replace("views", "labels = 0, views")
    run_text(text, figures, tmp_path / "run", teacher_run=str(tiny_run))
    assert knows_the_figures(tmp_path / "run")


def test_only_the_head_learns_in_the_head_epochs(figures, tmp_path):
    weights = []
    for epochs in (1, 2, 3):
        text = TINY_RECIPE.replace("0.01 }", "0.01, head_epochs = 2, keep_best = false }")
        done = run_text(text, figures, tmp_path / str(epochs), epochs=epochs)
        backbone = read_network(tmp_path / str(epochs), done).backbone
        weights.append((backbone.conv1[0].weight, backbone.fc.weight))
    assert weights[0][0].equal(weights[1][0]) and not weights[0][1].equal(weights[1][1])
    assert not weights[1][0].equal(weights[2][0])


@pytest.mark.parametrize("stage", ["teacher", "student"])
def test_a_run_killed_in_either_stage_ends_as_an_unbroken_one(
    stage, figures, tmp_path, monkeypatch, capsys
):
    text = STUDENT.replace("= 8", "= 2").replace("erase = 0", "degrade = 0.5")
    text += TEACHER.replace("= 6", "= 2")
    rng = np.random.default_rng(0)
    others = save(tmp_path / "others", [patchwork(rng) for _ in range(20)])

    def run(name):
        return run_text(text, figures, tmp_path / name, others=[others])

    def due(state):
        return state.step == 9 and state.recipe.has_teacher == (stage == "student")

    kill_when(due, lambda: run("killed"), monkeypatch)
    assert run("killed") == run("unbroken")
    assert capsys.readouterr().out.count("Resuming at step 9") == 1


def test_another_student_takes_a_copy_of_the_teacher(figures, tmp_path, capsys):
    short = STUDENT.replace("= 8", "= 1")
    run_text(short + TEACHER.replace("= 6", "= 1"), figures, tmp_path / "first")
    for out, epochs, reused in (("same", "= 1", True), ("other", "= 2", False)):
        shutil.copytree(tmp_path / "first/teacher", tmp_path / out / "teacher")
        capsys.readouterr()
        run_text(short + "dropout = 0\n" + TEACHER.replace("= 6", epochs), figures, tmp_path / out)
        assert ("already trained" in " ".join(capsys.readouterr().out.split())) == reused


def test_unlabelled_crops_need_a_teacher(figures, tmp_path):
    with pytest.raises(DropnetError, match=r"need a \[teacher\]"):
        run_text(TINY_RECIPE, figures, tmp_path / "run", unlabelled=[PEOPLE[0].parent])


def test_a_labelled_file_is_neither_unlabelled_nor_an_other(figures, tmp_path):
    (tmp_path / "link").symlink_to(figures.parent)
    text = STUDENT.replace("= 8", "= 1") + TEACHER.replace("= 6", "= 1")
    done = run_text(text, figures, tmp_path / "run", unlabelled=[tmp_path / "link", PEOPLE[0]])
    assert done.provenance.unlabelled_crops == 1
    with pytest.raises(DropnetError, match=r"0-0\.png is given as a crop, and also under --others"):
        run_text(text, figures, tmp_path / "refused", others=[tmp_path / "link"])


@pytest.mark.parametrize("mirror", [False, True])
def test_a_teacher_mirrors_only_if_its_student_does(figures, mirror):
    recipe = Recipe(augmentation=Augmentation(mirror=mirror), teacher=Recipe())
    planned = plan(recipe, choose_inputs(recipe, [read_data_set(figures)]))
    assert planned.recipe.teacher.augmentation.mirror == mirror


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_an_unfit_backbone_is_refused_before_any_training(role, figures, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "train_step", None)
    parts = {"student": TINY_RECIPE, "teacher": TEACHER}
    parts["teacher"] += "standardise_features = true"
    parts[role] = parts[role].replace("test_resnet", "dla46_c")  # It ends in a convolution.
    with pytest.raises(DropnetError, match="needs a backbone that ends in one linear"):
        run_text("".join(parts.values()), figures, tmp_path / "run")


def test_a_model_trained_with_negative_pictures_withholds_such(tmp_path):
    rng = np.random.default_rng(2)
    rows = [(n % 2, n // 2 % 2) for n in range(160)]
    crops = save(tmp_path / "crops", [figure(*row, rng) for row in rows])
    lines = [f"{n}.png,{('blue', 'red')[red]},{green}" for n, (red, green) in enumerate(rows)]
    (crops / "labels.csv").write_text("\n".join(["image,top,green_bottom", *lines]))
    others = save(tmp_path / "others", [patchwork(rng) for _ in range(100)])
    text = TINY_RECIPE.replace("= 8", "= 16") + 'subject = "person"\n'
    run_text(text, crops / "labels.csv", tmp_path / "run", others=[others])
    assert dropnet("export", tmp_path / "run", "--out", tmp_path / "model").returncode == 0

    tagger = Tagger(tmp_path / "model")
    assert not any(result.withheld for result in tagger.tag([figure(*r, rng) for r in rows[:40]]))
    away = [r for r in tagger.tag([patchwork(rng) for _ in range(40)]) if r.withheld]
    assert len(away) >= 36
    assert away[0].tags == [] and list(away[0].scores)[3:] == ["is_crop"]
    assert away[0].withheld.code == "not_a_crop"
    assert "one person" in away[0].withheld.message and "--detect" in away[0].withheld.message


def test_by_default_a_model_withholds_a_page_of_text(figures, tmp_path):
    text = TINY_RECIPE.replace("synthetic_negatives = false", "").replace("= 8", "= 24")
    run_text(text, figures, tmp_path / "run")
    assert dropnet("export", tmp_path / "run", "--out", tmp_path / "model").returncode == 0
    page, rng = np.full((160, 120, 3), 250, np.uint8), np.random.default_rng(2)
    for line in range(12, 160, 12):
        cv2.putText(page, "Opening hours", (4, line), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0))
    crops = [figure(n % 2, n // 2 % 2, rng) for n in range(40)]
    withheld = [bool(result.withheld) for result in Tagger(tmp_path / "model").tag([page, *crops])]
    assert withheld == [True] + [False] * 40


def test_a_large_folder_of_negatives_is_sampled_evenly(figures, tmp_path, monkeypatch):
    monkeypatch.setattr("dropnet.data.unlabelled.MAX_NEGATIVES_OF_A_FOLDER", 3)
    for name in "abcdefghi":
        (tmp_path / f"{name}.jpg").touch()
    inputs = choose_inputs(Recipe(), [read_data_set(figures)], [], [tmp_path])
    assert [path.stem for path in flat(inputs.negatives)] == ["a", "d", "g"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(DropnetError, match="holds no image"):
        choose_inputs(Recipe(), [read_data_set(figures)], [tmp_path / "empty"])


def test_validation_holds_nobody_whom_the_teacher_trained_on(figures, tiny_run, tmp_path):
    def people(folder, held_out):
        scored = scored_labels(folder)
        return {*np.array(scored.identities)[scored.held_out == held_out]}

    text = STUDENT.replace("= 8", "= 1") + "seed = 5"
    plain = choose_inputs(
        Recipe(seed=5, validation_share=0.25), [read_data_set(figures)]
    ).validation
    assert {*plain.identities} & people(tiny_run, False)
    run = run_text(text, figures, tmp_path / "run", teacher_run=str(tiny_run))
    assert people(tmp_path / "run", True) == people(tiny_run, True)
    assert (run.provenance.training_crops, run.provenance.validation_crops) == (120, 40)


def test_data_that_all_trained_the_teacher_is_refused(figures, tiny_run, tmp_path):
    scored = scored_labels(tiny_run)
    rows = [f"{p},{n % 2}" for n, p in enumerate(scored.paths) if not scored.held_out[n]]
    (tmp_path / "seen.csv").write_text("\n".join(["image,red_top", *rows]))
    with pytest.raises(DropnetError, match="All of these people trained the teacher"):
        run_text(STUDENT, tmp_path / "seen.csv", tmp_path / "run", teacher_run=str(tiny_run))


def test_a_teacher_that_mirrored_cannot_teach_left_and_right(figures, tiny_run, tmp_path):
    text = STUDENT.replace("erase = 0", "erase = 0, mirror = false")
    with pytest.raises(DropnetError, match="learned from mirrored crops"):
        run_text(text, figures, tmp_path / "run", teacher_run=str(tiny_run))
