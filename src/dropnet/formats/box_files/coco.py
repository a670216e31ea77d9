"""COCO's JSON: a whole document, or a detector's list of results."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import (
    Boxes,
    BoxList,
    Corners,
    ListedBox,
    Place,
    checked,
    confidence_in,
    id_in,
    image_size,
    own_attributes,
    reading,
    track_in,
)

FORM = 'A COCO file is {"images": [{"id", "file_name"}], "annotations": [{"image_id", "bbox"}]}.'
_NUMBERS_NOTE = (
    "{} names no files, so each image_id is taken for the number that is an image's name. "
    'If it is not, give {{"images": ..., "annotations": ...}} with the images of your data set.'
)


class _Image(Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(Struct, gc=False):
    image_id: int | str
    bbox: Corners
    id: int | str | None = None
    category_id: int | str | None = None
    iscrowd: int | bool | None = None
    score: float | None = None
    track_id: int | str | None = None
    file_name: str | None = None  # in Ultralytics' results
    attributes: Any = None  # CVAT's


class _Category(Struct):
    id: int | str
    name: str


class Document(Struct):
    annotations: list[_Annotation]
    images: list[_Image] | None = None
    categories: list[_Category] = []


def are_results(records: list[Any]) -> bool:
    return any(
        isinstance(first, dict) and {"image_id", "bbox"} <= {*first} for first in records[:1]
    )


def read(path: Path, document: Document) -> BoxList:
    images: dict[str, _Image] = {}
    for image in document.images or ():
        if images.setdefault(str(image.id), image) != image:
            raise DropnetError(f"{path}: two images have the id {image.id}. Give each its own.")
    boxes: Boxes = {}
    for index, annotation in enumerate(document.annotations):
        key = str(annotation.image_id)
        if annotation.iscrowd:
            continue
        with reading(path, f"annotations[{index}]"):
            if document.images is not None and key not in images:
                raise ValueError(f"no image has the id {key}")
            image = images.get(key) or _Image(key, annotation.file_name or key)
            boxes.setdefault(Place(image.file_name), []).append(_box(annotation, image))
    numbered = not images and any(place.name.isdecimal() for place in boxes)
    names = {str(kind.id): kind.name for kind in document.categories}
    return BoxList(path, boxes, names, notes=(_NUMBERS_NOTE.format(path),) if numbered else ())


def _box(annotation: _Annotation, image: _Image) -> ListedBox:
    x, y, width, height = annotation.bbox
    attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
    track = track_in(attributes.get("track_id", annotation.track_id))
    return ListedBox(
        checked(x, y, x + width, y + height),
        image_size=image_size(image.width, image.height),
        category=id_in(annotation.category_id),
        box_id=id_in(annotation.id) or track,
        track_id=track,
        confidence=confidence_in(attributes.get("score", annotation.score)),
        attributes=own_attributes(attributes),
    )
