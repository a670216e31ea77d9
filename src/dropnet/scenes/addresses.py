"""A camera's address: how it gets its password, and how much of it may be shown."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from dropnet.errors import DropnetError

_PLACEHOLDER, _VARIABLE = "{password}", "DROPNET_CAMERA_PASSWORD"
_STREAM = r"(rtsps?|https?)://"
_CAMERA = re.compile(r"/dev/video\d+|camera:\d+", re.IGNORECASE)
_PARTS = re.compile(r"(\w+://)?([^/?#]*)([^?#]*)(.*)", re.DOTALL)
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?")
# Names such as `Channels`, `101` and `h264Preview_01_main`. A random token has more pieces.
_WORD = r"(([A-Za-z][a-z]{0,15}|[A-Z]{2,6})\d{0,4}([A-Z][a-z]{1,15}\d{0,4})?|\d{1,4}[a-z]?)"
_PLAIN_NAME = re.compile(rf"({_WORD}([_.-]{_WORD})*)?")
_ABOUT_LOGIN = "pas|pw|token|secret|key|auth|login|user|admin"
_PERHAPS_ADDRESS = rf"(rtsp|rtmp|http)s?:|:.*@|[?&].*=|({_ABOUT_LOGIN})\w*="


def is_camera(address: str) -> bool:
    return bool(_CAMERA.fullmatch(address.strip()))


def is_live(address: str) -> bool:
    return is_camera(address) or bool(re.match(_STREAM, address.strip(), re.IGNORECASE))


def with_password(address: str) -> str:
    """Puts the environment's password in the place of `{password}`."""
    if _PLACEHOLDER in address and _VARIABLE not in os.environ:
        raise DropnetError(f"The address has {_PLACEHOLDER}, so set {_VARIABLE}.")
    return address.strip().replace(_PLACEHOLDER, quote(os.environ.get(_VARIABLE, ""), safe=""))


def public_name(address: str) -> str:
    """The scheme, the host, and the path for as long as it consists of plain names."""
    if is_camera(address):
        return address.strip()
    parts = _PARTS.fullmatch(address.strip())
    assert parts
    scheme, authority, path, query = parts.groups("")
    host = authority.rpartition("@")[2]
    # With a later @, what looks like a host and a port may be a user and a part of a password.
    if not _HOST.fullmatch(host) or (":" in authority and "@" in path + query):
        return f"{scheme}***"
    shown = [scheme + host]
    for name in path.split("/")[1:]:
        if "@" in path or not _PLAIN_NAME.fullmatch(name) or re.search(_ABOUT_LOGIN, name, re.I):
            return "/".join([*shown, "***"])
        shown.append(name)
    return "/".join(shown)


def without_passwords(message: str, arguments: Iterable[str]) -> str:
    """For an error that quotes a mistyped address, or one that was given in the wrong place."""
    for argument in arguments:
        given = re.sub(r"^--[\w-]+=", "", argument)
        if re.search(_PERHAPS_ADDRESS, given, re.IGNORECASE) and not os.path.lexists(given):
            for form in (given, repr(given)[1:-1], str(Path(given))):
                message = message.replace(form, public_name(given))
    return message
