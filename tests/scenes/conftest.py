import pytest
from PIL import Image
from support import PEOPLE


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def street():
    """A frame with three people pasted in, their boxes, and each of them alone."""
    frame, boxes, crops = Image.new("RGB", (641, 479), (90, 110, 70)), [], []
    for path, (x, y) in zip(PEOPLE, [(13, 27), (201, 150), (455, 301)], strict=False):
        crops.append(Image.open(path).convert("RGB"))
        frame.paste(crops[-1], (x, y))
        boxes.append([x, y, x + crops[-1].width, y + crops[-1].height])
    return frame, boxes, crops
