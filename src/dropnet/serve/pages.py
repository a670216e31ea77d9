"""The page and the API's reference. Their files are listed and read once, at the start."""

from importlib.resources import files
from pathlib import PurePosixPath
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.routing import Route

from dropnet.shipped_files import EXAMPLES

_EXAMPLE_FOLDERS = {"pedestrian": "people", "face": "faces"}
_MEDIA_TYPES = {
    "": "text/html",
    ".css": "text/css",
    ".jpg": "image/jpeg",
    ".js": "text/javascript",
    ".json": "application/json",
}
_HEADERS = {
    # Swagger UI sets styles on its elements.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def page_routes(openapi: dict[str, Any]) -> list[Route]:
    ours = files("dropnet.serve") / "static"
    swagger = files("bentoml._internal.server") / "static_content"
    examples = {
        model: {f"examples/{file.name}": file for file in sorted(EXAMPLES.glob(f"{folder}/*.jpg"))}
        for model, folder in _EXAMPLE_FOLDERS.items()
    }
    sources = {
        "": ours / "index.html",
        "docs": ours / "docs.html",
        **{f"static/{f.name}": f for f in ours.iterdir() if f.name.endswith((".css", ".js"))},
        **{f"static/{n}": swagger / n for n in ("swagger-ui.css", "swagger-ui-bundle.js")},
        **{path: file for group in examples.values() for path, file in group.items()},
    }
    contents = {path: file.read_bytes() for path, file in sources.items()}
    contents["openapi.json"] = msgspec.json.encode(openapi)
    contents["examples.json"] = msgspec.json.encode({m: list(g) for m, g in examples.items()})
    return [
        Route(
            f"/{path}",
            Response(content, 200, _HEADERS, _MEDIA_TYPES[PurePosixPath(path).suffix]),
            methods=["GET"],
        )
        for path, content in contents.items()
    ]
