"""CVAT's XML for images and for video, and Pascal VOC's."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import (
    Boxes,
    BoxList,
    Corners,
    ListedBox,
    Place,
    around_centre,
    checked,
    confidence_in,
    enclosing,
    image_size,
    number,
    own_attributes,
    reading,
    track_in,
    whole_number,
)
from dropnet.images import SUFFIXES

MAX_XML_BYTES = 256 * 2**20  # Its tree takes about ten times as much memory.
_CVAT_UNSET = "__undefined__"
_VOC_IMAGE_FOLDERS = {"Annotations": "JPEGImages", "annotations": "images"}


def files_in(folder: Path) -> list[Path]:
    files = sorted(folder.rglob("*.[xX][mM][lL]"))
    return [file for file in files if not re.search(r"(^|[/\\])\.", str(file.relative_to(folder)))]


def read(path: Path) -> BoxList:
    """`path` is a CVAT file, a VOC file, or a folder that holds one of the first or VOC's."""
    folder, files = (path, files_in(path)) if path.is_dir() else (path.parent, [path])
    boxes: Boxes = {}
    for file in files:
        root = _parse(file)
        if root.tag == "annotations" and len(files) == 1:
            return _cvat(file, root)
        if root.tag != "annotation":
            raise DropnetError(
                f"{file} is a CVAT file among other XML files. Give the one to read."
                if root.tag == "annotations"
                else f"{file} is neither CVAT's XML nor Pascal VOC's: it starts with <{root.tag}>."
            )
        place = Place(_voc_image(file, root, folder))
        if place in boxes:
            raise DropnetError(f"{file} and another file both describe {place}. Keep one.")
        boxes[place] = list(_voc_boxes(file, root))
    return BoxList(path, boxes)


def _parse(file: Path) -> Element:
    if file.stat().st_size > MAX_XML_BYTES:
        raise DropnetError(
            f"{file} is over {MAX_XML_BYTES >> 20} MiB, the limit for XML. Export it in parts."
        )
    try:
        root: Element | None = ElementTree.parse(file).getroot()
    except DefusedXmlException as error:
        raise DropnetError(f"{file} defines XML entities, which dropnet does not read.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise DropnetError(f"{file} is not valid XML: {error}.") from error
    assert root is not None
    return root


def _size(width: str | None, height: str | None) -> tuple[int, int] | None:
    return image_size(*(number((side or "").strip() or "0") for side in (width, height)))


def _listed(
    corners: Corners,
    size: tuple[int, int] | None,
    label: str | None,
    values: Mapping[str, str],
) -> ListedBox:
    track = track_in(values.get("track_id"))
    return ListedBox(
        corners,
        image_size=size,
        category=(label or "").strip() or None,
        box_id=track,
        track_id=track,
        confidence=confidence_in(values.get("score")),
        attributes=own_attributes(values),
    )


def _cvat(file: Path, root: Element) -> BoxList:
    listing = BoxList(file, {})
    has_subsets = len({image.get("subset") for image in root.iterfind("image")}) > 1
    for image in root.iterfind("image"):
        name = image.get("name", "").strip()
        if has_subsets and name:  # Each has its own folder, and its names may repeat another's.
            name = f"{image.get('subset', 'default')}/{name}"
        with reading(file, f"image {name!r}"):
            if not name or Place(name) in listing.boxes:
                raise ValueError("it needs a name of its own")
            size = _size(image.get("width"), image.get("height"))
            shapes = (_cvat_box(shape, shape, size) for shape in image)
            listing.boxes[Place(name)] = list(filter(None, shapes))
        listing.subsets[name] = image.get("subset", "")
        if tags := image.findall("tag"):
            values = {key: value for tag in tags for key, value in _cvat_values(tag).items()}
            labels = [tag.get("label", "") for tag in tags]
            listing.image_labels[name] = own_attributes({"tags": labels, **values})
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise DropnetError(f"{file} holds the tracks of several videos. Export each task alone.")
    for track in tracks:
        with reading(file, f"track {track.get('id')}"):
            task, offset = _cvat_task(root, track.get("task_id"))
            sides = [task.findtext(f".//original_size/{side}") for side in ("width", "height")]
            for shape in track:
                if box := _cvat_box(shape, track, _size(*sides)):
                    if (frame := whole_number(shape.get("frame", "")) - offset) < 0:
                        raise ValueError(f"frame {frame + offset} lies before its task")
                    name = f"frame_{frame:06}"  # as CVAT saves it
                    listing.boxes.setdefault(Place(name), []).append(box)
    return listing


def _cvat_task(root: Element, task_id: str | None) -> tuple[Element, int]:
    """Returns a task's description, and the number that a project gives its video's first frame.

    A project numbers the frames through all the tasks of a subset.
    """
    offsets: Counter[str] = Counter()
    for task in root.iterfind("meta/project/tasks/task"):
        subset = task.findtext("subset", "")
        if task.findtext("id", "").strip() == task_id:
            return task, offsets[subset]
        step = (task.findtext("frame_filter") or "").partition("=")[2] or "1"
        start, size = (whole_number(task.findtext(key) or "0") for key in ("start_frame", "size"))
        offsets[subset] += start + whole_number(step) * size
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise ValueError("it belongs to none of the project's tasks")
    return next(root.iterfind("meta"), Element("meta")), 0


def _cvat_box(shape: Element, owner: Element, size: tuple[int, int] | None) -> ListedBox | None:
    """`owner` has the label: it is the shape's track, or the shape itself."""

    def numbers(*names: str) -> list[float]:
        if missing := [name for name in names if name not in shape.attrib]:
            raise ValueError(f"a {shape.tag} has no {missing[0]}")
        return [number(shape.attrib[name]) for name in names]

    if shape.get("outside") == "1":  # It only marks where a track leaves the picture.
        return None
    if shape.tag == "box":
        corners = _rotated(checked(*numbers("xtl", "ytl", "xbr", "ybr")), shape.get("rotation"))
    elif shape.tag == "polygon":
        corners = enclosing(list(map(number, re.split("[,;]", shape.get("points", "")))))
    elif shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        corners = checked(left, top, left + width, top + height)
    else:
        return None
    values = {key: value for key, value in shape.items() if key in ("track_id", "score")}
    if owner is not shape:
        values["track_id"] = owner.get("id", "")
    return _listed(corners, size, owner.get("label"), _cvat_values(shape) | values)


def _rotated(corners: Corners, degrees: str | None) -> Corners:
    """Returns the upright box around one that is turned about its centre."""
    if not (angle := math.radians(number(degrees or "0"))):
        return corners
    x1, y1, x2, y2 = corners
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), x2 - x1, y2 - y1
    sides = width * cos + height * sin, width * sin + height * cos
    return around_centre((x1 + x2) / 2, (y1 + y2) / 2, *sides)


def _cvat_values(shape: Element) -> dict[str, str]:
    values = {
        item.get("name", ""): (item.text or "").strip() for item in shape.findall("attribute")
    }
    return {name: "" if value == _CVAT_UNSET else value for name, value in values.items()}


def _voc_image(file: Path, root: Element, folder: Path) -> str:
    """Returns the image's name, from `folder` on.

    An image with the XML file's own name comes first, since `filename` goes stale when both are
    renamed.
    """
    here = file.absolute().parent
    images = here.parent / _VOC_IMAGE_FOLDERS.get(here.name, here.name)
    stated = (root.findtext("filename") or "").strip()
    if Path(stated).stem != file.stem:
        namesakes = (up / (file.stem + end) for up in (here, images) for end in SUFFIXES)
        stated = min((path.name for path in namesakes if path.is_file()), default=stated)
    within = (_VOC_IMAGE_FOLDERS.get(part, part) for part in file.relative_to(folder).parts[:-1])
    return str(Path(*within, stated or file.stem))


def _voc_boxes(file: Path, root: Element) -> Iterator[ListedBox]:
    for index, item in enumerate(root.iterfind("object"), start=1):
        with reading(file, f"object {index}"):
            edges = (
                item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")
            )
            left, top, right, bottom = map(number, edges)
            values = {action.tag: action.text or "" for action in item.iterfind("actions/*")}
            for attribute in item.iterfind("attributes/attribute"):
                value = attribute.findtext("value", "").strip().replace(_CVAT_UNSET, "")
                values[attribute.findtext("name", "").strip()] = value
            # VOC's first pixel is (1, 1), and its far edges are inside the box.
            corners = _rotated(checked(left - 1, top - 1, right, bottom), values.get("rotation"))
            size = _size(root.findtext("size/width"), root.findtext("size/height"))
            yield _listed(corners, size, item.findtext("name"), values)
