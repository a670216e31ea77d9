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
ThresholdSet = Annotated[str, Option(help="The threshold set: f1, accuracy or balanced.")]
Overrides = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="One threshold. May be repeated.")
]
Threads = Annotated[int | None, Option(min=1, help="Default: one for each core, up to 8.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
