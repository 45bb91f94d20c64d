"""Options that several commands share."""

from typing import Annotated, Literal

import typer

DEFAULT_MODEL = "swin-t"
_PANEL = "Model"

Model = Annotated[
    str,
    typer.Option(
        "--model", metavar="M", help="swin-t, lite, a .pth file, a model directory or a Hub id.", rich_help_panel=_PANEL
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="D", help="cpu, cuda or cuda:N. Default: a GPU if there is one.", rich_help_panel=_PANEL
    ),
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "int8"],
    typer.Option(
        "--precision",
        help="auto is bf16 on hardware that has it, else fp32. int8 is for PET-DINO's inference on a CPU.",
        rich_help_panel=_PANEL,
    ),
]
BatchSize = Annotated[
    int | None,
    typer.Option(
        "--batch-size",
        min=1,
        metavar="N",
        help="Images or tiles in one pass. Default: automatic.",
        rich_help_panel=_PANEL,
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers", min=1, metavar="N", help="Threads that decode images. Default: automatic.", rich_help_panel=_PANEL
    ),
]
Seed = Annotated[int, typer.Option("--seed", min=0, metavar="N", help="The seed of all random sampling.")]
MaskModel = Annotated[
    str | None,
    typer.Option("--mask-model", metavar="M", help="A SAM 2 model's Hub id or directory. Default: SAM 2.1 Tiny."),
]
