"""Options that several commands share."""

from typing import Annotated

from typer import Option

Model = Annotated[
    str, Option("--model", "-m", help="A shipped model (pedestrian, face), or a model folder.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or tensorrt.")]
Precision = Annotated[
    str, Option(help="auto, fp32, fp16 or int8. auto takes the fastest that passed parity.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
