"""Finds the image, or the frame of a video, that each entry of a box file means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import BoxList, ListedBox, Place, is_image_name
from dropnet.formats.image_search import AmbiguousName, match_images
from dropnet.images import is_video

# Ultralytics writes clip_1.txt for the first frame of clip.mp4, and CVAT writes frame_000000.
_FRAME_NAME = re.compile(r"(.+)_(\d{1,9})")
_CVAT_FRAME = re.compile(r"(?:.*[/\\])?frame_(\d{6})(\.\w+)?")
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


@dataclass(frozen=True)
class Matches:
    boxes: dict[str, list[ListedBox]] = field(default_factory=dict)  # by the image's path
    # By the video's path, and then by frame, from 1.
    frames: dict[str, dict[int, list[ListedBox]]] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)  # entries that are not among the paths
    notes: list[str] = field(default_factory=list)  # all that the user should be told


def match(listing: BoxList, paths: Sequence[str], given: Sequence[Path]) -> Matches:
    """Finds the boxes of `paths`, the images and videos under the files and folders `given`."""
    images, videos = ([path for path in paths if is_video(path) == kind] for kind in (False, True))
    home = listing.path if listing.path.is_dir() else listing.path.parent
    folders = list(dict.fromkeys([home, Path(), *filter(Path.is_dir, given)]))
    try:
        found = _in_images(listing, images, folders)
        if videos:  # An image that is named like a video has none of its frames.
            found = {at: image for at, image in found.items() if not (at.name and at.frame)}
        rest = [place for place in listing.boxes if place not in found]
        in_videos = _in_videos(listing, rest, videos, folders) if videos else {}
    except AmbiguousName as error:
        raise DropnetError(
            f"In {listing.path}, {error}. Give only the images that the boxes are for."
        ) from error
    matches = Matches(notes=list(listing.notes))
    for place, boxes in listing.boxes.items():
        if boxes and place in found:
            matches.boxes.setdefault(found[place], []).extend(boxes)
        elif boxes and place in in_videos:
            video, frame = in_videos[place]
            matches.frames.setdefault(video, {}).setdefault(frame, []).extend(boxes)
        elif boxes:
            matches.unmatched.append(str(place))
    if not (matches.boxes or matches.frames):
        need = "" if images else " Boxes for a video need frame numbers."
        raise DropnetError(
            f"No image under the paths has a box in {listing.path}. It starts with "
            f"{matches.unmatched[0]}, and the paths with {''.join(paths[:1])}.{need}"
        )
    return matches


def _in_images(listing: BoxList, images: list[str], folders: list[Path]) -> dict[Place, str]:
    if Place() in listing.boxes:
        if len(images) != 1:
            raise DropnetError(
                f"{listing.path} does not say which image or frame each box is in. Add a column "
                "'source' or 'frame', or give the one image that the boxes are for."
            )
        return {Place(): images[0]}
    if not any(place.name for place in listing.boxes):
        return _by_frame(list(listing.boxes), images)
    named = _named([place.name for place in listing.boxes], images, folders, listing.stems)
    return {place: named[place.name] for place in listing.boxes if place.name in named}


def _named(
    names: list[str], files: list[str], folders: list[Path], stems: bool = False
) -> dict[str, str]:
    """Returns the file of each name that has one. A name may lack its suffix, or leading zeros."""
    bare = {name for name in names if stems or not (is_image_name(name) or is_video(name))}
    found: dict[str, str | None] = {}
    for is_bare in (False, True):
        if group := [name for name in dict.fromkeys(names) if (name in bare) == is_bare]:
            found |= zip(group, match_images(group, files, folders, stems=is_bare), strict=True)
    if numbers := [name for name in found if not (found[name] or stems) and name.isdecimal()]:
        padded: dict[str, list[str]] = {}
        for file in files:
            stem = re.sub(r"^COCO_\w+_", "", PurePath(file).stem)
            padded.setdefault(stem.lstrip("0"), []).append(file)
        found |= {name: _only(repr(name), padded.get(name.lstrip("0"), [])) for name in numbers}
    return {name: file for name, file in found.items() if file}


def _only(entry: str, files: list[str]) -> str | None:
    if len(files) > 1:
        raise AmbiguousName(f"{entry} could be {files[0]} or {files[1]}")
    return next(iter(files), None)


def _by_frame(places: list[Place], images: list[str]) -> dict[Place, str]:
    """The last number in a file's name is its frame.

    The folder shows whether the names count from 0, since the paths may hold only a part of it.
    """

    def pattern_and_number(path: PurePath) -> tuple[str, int | None]:
        last = _LAST_NUMBER.search(path.stem)
        return re.sub(r"\d+", "", path.stem), int(last[1]) if last else None

    @cache
    def from_zero(folder: Path) -> set[str]:
        names = (pattern_and_number(path) for path in folder.iterdir() if is_image_name(path.name))
        return {pattern for pattern, number in names if number == 0}

    frames: dict[int | None, list[str]] = {}
    for image in images:
        pattern, number = pattern_and_number(PurePath(image))
        if number is not None:
            shift = pattern in from_zero(Path(image).parent)
            frames.setdefault(number + shift, []).append(image)
    found = {place: _only(str(place), frames.get(place.frame, [])) for place in places}
    return {place: image for place, image in found.items() if image}


def _in_videos(
    listing: BoxList, places: list[Place], videos: list[str], folders: list[Path]
) -> dict[Place, tuple[str, int]]:
    """Returns the video and the frame of each place that has one."""
    named: dict[Place, tuple[str, int]] = {}
    for place in places:
        if place.frame is not None:
            named[place] = place.name, place.frame
        elif cvat := _CVAT_FRAME.fullmatch(place.name):
            named[place] = "", int(cvat[1]) + 1
        elif parts := _FRAME_NAME.fullmatch(place.name):
            named[place] = parts[1], int(parts[2])
    from_zero = {name for name, frame in named.values() if frame == 0}
    files = _named([name for name, _ in named.values() if name], videos, folders)
    # Frames without a video's name are those of the images, if they fit any.
    if len(places) == len(listing.boxes) and any(not name for name, _ in named.values()):
        if len(videos) > 1:
            raise DropnetError(
                f"{listing.path} is for one video, and the paths hold {len(videos)}."
            )
        files[""] = videos[0]
    return {
        place: (files[name], frame + (name in from_zero))
        for place, (name, frame) in named.items()
        if name in files
    }
