import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from scenes.drawn import DETECTOR, frame
from support import ROOT, TINY_RECIPE, changed
from typer.testing import CliRunner

from dropnet.cli import app
from dropnet.train.recipe import read_recipe

GUIDE = (ROOT / "docs/guide/own-attributes.md").read_text("utf-8").replace("\\\n", "")


def run(words):
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, (words, done.output)
    return done.stdout


@pytest.mark.slow
def test_the_commands_lead_from_words_to_a_model_that_says_how_it_was_labelled(
    draw, stand_in, tiny_model, monkeypatch
):
    # Small stand-ins take the place of each download: the encoder, the detector and the open model.
    embed, start = stand_in.embed_texts, shutil.copytree(tiny_model, Path("open").absolute())
    changed(start, subject="person", terms="Free for all")

    def in_colours(texts):
        return embed(
            [t.replace("hard hat", "red").replace("high-visibility", "blue") for t in texts]
        )

    monkeypatch.setattr(stand_in, "embed_texts", in_colours)
    monkeypatch.setattr("dropnet.scenes.scene.open_detector", lambda *_, **__: DETECTOR)
    for folder, count in (("site-photos", 30), ("new-photos", 1)):
        Path(folder).mkdir()
        for n in range(count):
            people = (10, 10, (250 - 3 * n, 0, 0)), (100, 50, (0, 0, 250 - 3 * n))
            Image.fromarray(frame(*people)).save(f"{folder}/{n}.png")
    for number in range(120):
        draw(f"{number}.png", ("red", "blue")[number % 2], ("green", "blue")[number // 2 % 2])
    Path("corrections.csv").write_text("image,hi_vis\ncrops/0.png,1")
    Path("site.toml").write_text(re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1])
    # The real recipe would download its backbone.
    assert not read_recipe(ROOT / "train/own-crops.toml").start_from
    assert not read_recipe(ROOT / "train/own-crops.toml").subjective  # It names no attribute.
    Path("train").mkdir()
    Path("train/own-crops.toml").write_text(TINY_RECIPE)
    for command in re.findall(r"^    dropnet (.*)", GUIDE, re.MULTILINE):
        run(shlex.split(command.replace("pedestrian-open", "open")))

    workers = [json.loads(line)["tags"] for line in Path("workers.jsonl").read_text().splitlines()]
    assert [{"helmet", "vest"} & {*tags} for tags in workers] == [{"helmet"}, {"vest"}]
    for model in ("site-model", "models/fast"):
        assert "Free for all" in Path(model, "README.md").read_text("utf-8")

    card = Path("models/own/README.md").read_text("utf-8")
    assert "model-labelled by SigLIP 2" in card
    assert "Internal use only" in card
    assert "agreement with that model" in run(["eval", "-m", "models/own", "--data", "own.csv"])
    assert '"upper_red"' in Path("own-tags.jsonl").read_text().partition('"vector"')[0]
