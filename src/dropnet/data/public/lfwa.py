"""LFWA: LFW's faces, with CelebA's 40 attributes."""

from pathlib import Path

import numpy as np

from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.data.public.files import among, coverage_note, images_in, label_file, matlab_file
from dropnet.errors import DropnetError
from dropnet.model.spec import DataSource, Vocabulary

_SOURCE = DataSource(
    name="LFWA",
    credit="Images by Huang et al. 2007; labels by Liu, Luo, Wang and Tang 2015",
    terms="Non-commercial research only, derived data included",
)
_LABEL_FILES = "lfw_att_40*.mat"
_SPLIT_FILE = "indices_train_test.mat"
_IMAGE_FOLDERS = ("lfw/lfw", "lfw", "lfw_funneled", "lfw-deepfunneled")


def is_in(folder: Path) -> bool:
    return label_file(folder, _LABEL_FILES) is not None


def read(folder: Path) -> DataSet:
    file, split_file = (label_file(folder, name) for name in (_LABEL_FILES, _SPLIT_FILE))
    assert file
    if split_file is None:
        raise DropnetError(f"{folder} lacks {_SPLIT_FILE}, which comes with {file.name}.")
    with matlab_file(file) as variables:
        names = [name.replace("\\", "/") for name in variables["name"]]
        vocabulary = Vocabulary(tuple(name.lower() for name in variables["AttrName"]), {})
        labels = (
            among(variables["label"], (-1, 0, 1)).reshape(len(names), len(vocabulary.attributes))
            == 1
        )
    images = images_in(folder, _IMAGE_FOLDERS)
    present = np.array([name in images for name in names])
    notes = coverage_note(file, present.sum(), len(names), folder / "lfw" / names[0])
    with matlab_file(split_file) as variables:
        numbers = [np.ravel(variables[f"indices_img_{part}"]) for part in ("train", "test")]
        among(np.concatenate(numbers), range(1, len(names) + 1))
        parts = [np.sort(part).astype(np.intp) - 1 for part in numbers]  # MATLAB counts from 1.
        parts = [rows[present[rows]] for rows in parts]
    train, test = (
        LabelledCrops(
            vocabulary,
            [images[names[row]] for row in rows],
            labels[rows].astype(np.float32),
            [f"LFW:{names[row].partition('/')[0]}" for row in rows],
            (_SOURCE,),
        )
        for rows in parts
    )
    return DataSet(train, test=test, notes=notes, subject="face")
