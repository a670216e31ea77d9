"""Puts keywords and MWG face regions into an XMP packet, and keeps all else that it holds."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from xml.etree.ElementTree import Element, SubElement, TreeBuilder, register_namespace, tostring

from defusedxml.ElementTree import DefusedXMLParser

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "dropnet": "urn:dropnet:xmp:1/",
}
BLANK = (
    f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/></x:xmpmeta>\n'
).encode()
_OUR_REGION = "dropnet: "  # how its description starts
_NO_TEXT = re.compile(r"[\x00-\x1f\ufffe\uffff|/]")  # XML forbids these, or they part keywords.


class _Document(TreeBuilder):
    """Keeps the prefixes, and the comments and instructions around the root too."""

    def __init__(self) -> None:
        super().__init__(insert_comments=True, insert_pis=True)
        self.start("document", {})

    def start_ns(self, prefix: str, uri: str) -> None:
        with suppress(ValueError):
            register_namespace(prefix or "ns0", uri)  # It refuses the names that it gives itself.

    def close(self) -> Element:
        return self.end("document")


class Packet:
    """Raises `SyntaxError`, `LookupError` or `ValueError` for what is no XMP."""

    def __init__(self, content: bytes) -> None:
        parser = DefusedXMLParser(target=_Document())
        parser.feed(content)
        self._document = parser.close()
        if (root := self._document.find(".//rdf:RDF", _NAMESPACES)) is None:
            raise ValueError("it has no rdf:RDF")
        self._root: Element = root

    def __bytes__(self) -> bytes:
        for prefix, uri in _NAMESPACES.items():
            register_namespace(prefix, uri)
        text = "\n".join(tostring(part, "unicode").rstrip() for part in self._document)
        return text.replace("\r", "&#13;").encode() + b"\n"

    def words(self, name: str) -> list[str]:
        found = self._root.iterfind(f"*/{name}", _NAMESPACES)
        texts = [part.text for whole in found for part in whole.iter() if isinstance(part.tag, str)]
        texts += [description.get(_tag(name)) for description in self._root]
        return [text for text in texts if text and not text.isspace()]

    def remove(self, name: str) -> None:
        for description in self._root:
            description.attrib.pop(_tag(name), None)
            description[:] = [child for child in description if child.tag != _tag(name)]

    def set_keywords(
        self, tags: Iterable[tuple[str, str]], subjects: Collection[str], older: "Packet"
    ) -> None:
        """Replaces the keywords `dropnet|SUBJECT|TAG` of these subjects.

        Photo tools read only the first list that they find, so a new list starts with the
        keywords that it would hide: the other lists', or else those of `older`.
        """
        ours = [("dropnet", subject, _NO_TEXT.sub(" ", tag)) for subject, tag in tags]
        added, leaves = self.words("dropnet:AddedSubjects"), set[str]()
        flat = [word for word in self.words("dc:subject") if word not in added]
        inherited = flat or (older.words("dc:subject") if ours else [])
        for name, separator in (("lr:hierarchicalSubject", "|"), ("digiKam:TagsList", "/")):
            words = self.words(name) or (older.words(name) if ours else [])
            if words or (ours and separator == "|"):
                stale = tuple(separator.join(["dropnet", subject, ""]) for subject in subjects)
                kept = [word for word in words or inherited if not word.startswith(stale)]
                self.set_words(name, words := [*kept, *map(separator.join, ours)])
                leaves |= {word.rpartition(separator)[2] for word in words}
        flat = flat if added else inherited
        wanted = [*(word for word in added if word in leaves), *(tag for *_, tag in ours)]
        self.set_words("dc:subject", [*flat, *wanted])
        self.set_words("dropnet:AddedSubjects", [word for word in wanted if word not in flat])

    def set_words(self, name: str, words: list[str]) -> None:
        if {*words} == {*self.words(name)}:
            return
        if (items := self._root.find(f"*/{name}/*[rdf:li]", _NAMESPACES)) is None:
            self.remove(name)
            items = _add(self._description(), name, "rdf:Seq" if "TagsList" in name else "rdf:Bag")
        dropped = {*self.words(name)} - {*words}
        items[:] = [item for item in items if item.text not in dropped]
        for word in sorted({*words} - {*self.words(name)}, key=words.index):
            _add(items, "rdf:li").text = word
        if not words:
            self.remove(name)

    def set_faces(
        self, faces: list[tuple[list[float], list[str]]], size: tuple[int, int], older: "Packet"
    ) -> None:
        """Takes areas with their tags. A region that has been given a name is the user's."""
        if faces and self._root.find("*/mwg-rs:Regions", _NAMESPACES) is None:
            self._description().extend(older._root.findall("*/mwg-rs:Regions", _NAMESPACES))
        if (regions := self._root.find(".//mwg-rs:RegionList/*", _NAMESPACES)) is None:
            if not faces:
                return
            self.remove("mwg-rs:Regions")
            info = _struct(self._description(), "mwg-rs:Regions", {})
            sides = {"stDim:w": size[0], "stDim:h": size[1], "stDim:unit": "pixel"}
            _struct(info, "mwg-rs:AppliedToDimensions", sides)
            regions = _add(info, "mwg-rs:RegionList", "rdf:Bag")
        regions[:] = [
            region
            for region in regions
            if _field(region, "mwg-rs:Name")
            or not _field(region, "mwg-rs:Description").startswith(_OUR_REGION)
        ]
        marked = [
            [float(_field(region, f"stArea:{side}") or "nan") for side in "xy"]
            for region in regions
            if _field(region, "mwg-rs:Type") == "Face"
        ]
        for (x, y, w, h), tags in faces:
            if not any(abs(x - at[0]) < w / 4 and abs(y - at[1]) < h / 4 for at in marked):
                text = _OUR_REGION + _NO_TEXT.sub(" ", ", ".join(tags) or "no tags")
                fields = {"mwg-rs:Type": "Face", "mwg-rs:Description": text}
                area = {
                    f"stArea:{k}": f"{v:.6f}" for k, v in zip("xywh", (x, y, w, h), strict=True)
                }
                region = _struct(regions, "rdf:li", fields)
                _struct(region, "mwg-rs:Area", area | {"stArea:unit": "normalized"})

    def _description(self) -> Element:
        if (found := self._root.find("rdf:Description", _NAMESPACES)) is not None:
            return found
        return SubElement(self._root, _tag("rdf:Description"), {_tag("rdf:about"): ""})


def _tag(name: str) -> str:
    prefix, _, local = name.partition(":")
    return f"{{{_NAMESPACES[prefix]}}}{local}"


def _add(parent: Element, *names: str) -> Element:
    """Adds elements within each other, and returns the innermost."""
    for name in names:
        parent = SubElement(parent, _tag(name))
    return parent


def _struct(parent: Element, name: str, fields: Mapping[str, object]) -> Element:
    struct = SubElement(parent, _tag(name), {_tag("rdf:parseType"): "Resource"})
    for field, value in fields.items():
        _add(struct, field).text = str(value)
    return struct


def _field(struct: Element, name: str) -> str:
    """XMP may hold a field as an attribute or as an element."""
    values = (e.text if e.tag == _tag(name) else e.get(_tag(name)) for e in struct.iter())
    return next(filter(None, values), "").strip()
