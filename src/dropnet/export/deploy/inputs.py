"""What both writers take from the user: an engine, and names."""

from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.model_folder import ModelFolder
from dropnet.runners.engine_file import Engine, read_masked_engine


def read_engine(path: Path, model: ModelFolder, host: str) -> Engine:
    engine = read_masked_engine(path, model)
    if engine.record.target.library != "tensorrt" or engine.record.verified == "unverified":
        raise DropnetError(
            f"{path} is not a verified engine of TensorRT itself, which {host} needs: it does "
            f"not load those of TensorRT for RTX. Run dropnet engine where {host} runs."
        )
    if not engine.record.planar:
        raise DropnetError(
            f"{path} takes uint8 crops, and {host} is set up for floats. Make an engine for it "
            "with dropnet engine --out."
        )
    return engine


def check_names(model: ModelFolder, host: str, most_bytes: int | None = None) -> None:
    """Both hosts would cut such a name short, or take it for two."""
    for name in model.spec.attributes:
        if set(name) & set("\n\r\0"):
            raise DropnetError(f"{host} cannot show the attribute {name!r}: it is not one line.")
        if most_bytes and len(name.encode()) > most_bytes:
            raise DropnetError(
                f"{host} cannot show the attribute {name!r}: over {most_bytes} bytes."
            )


def quoted(text: str) -> str:
    """A string literal of C++ and of protobuf's text format, in which any text stays text."""
    # Octal escapes end after three digits, unlike hexadecimal ones. "??" may start a trigraph.
    plain = set(range(32, 127)) - set(b'\\?"')
    escaped = (
        chr(byte) if byte in plain else '\\"' if chr(byte) == '"' else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'
