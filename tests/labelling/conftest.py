import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from dropnet.arrays import InputSize
from dropnet.cli import app
from dropnet.labelling.embeddings import Encoder
from dropnet.labelling.prompts import BANDS

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (90,) * 3}
# The stand-in's dimensions. A crop has only the first three.
WORDS = [{"red"}, {"green"}, {"blue"}, {"top", "shirt", "vest"}, {"trousers", "jeans"}]


class ColourEncoder:
    """Stands in for SigLIP 2. It sees each band's mean colour, and reads a few words."""

    size = InputSize(32, 16)
    device = "cpu"

    def __init__(self):
        self.crops_seen = 0

    def embed_crops(self, crops):
        self.crops_seen += len(crops)
        bands = [crops[:, round(32 * top) : round(32 * bottom)] for top, bottom in BANDS.values()]
        colours = np.stack([band.mean(axis=(1, 2)) for band in bands], axis=1) / 255
        colours -= colours.mean(axis=2, keepdims=True)
        return np.pad(0.4 * colours, [(0, 0), (0, 0), (0, len(WORDS) - 2)])

    def embed_texts(self, texts):
        rows = [[*(bool(words & set(text.split())) for words in WORDS), 1] for text in texts]
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture
def stand_in(monkeypatch):
    network = ColourEncoder()
    monkeypatch.setattr(Encoder, "_network", network)
    return network


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Writes a figure into `crops/` of the working folder. A colour is a name, or RGB."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)

    def draw(name, top, bottom="grey", width=16):
        halves = np.array([COLOURS.get(colour, colour) for colour in (top, bottom)])
        pixels = halves.repeat(16, axis=0)[:, None] + rng.integers(-5, 6, (32, width, 3))
        path = tmp_path / "crops" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path, "PNG")
        return path

    return draw


@pytest.fixture
def label(stand_in):
    """Runs `dropnet label crops -o labels.csv` with further options."""

    def label(*options):
        words = ["label", "crops", "-o", "labels.csv", *map(str, options)]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return label
