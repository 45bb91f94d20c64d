"""`petdino export`: writes a model and its prompts as ONNX graphs and JSON."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from petdino_cli import options
from petdino_cli.console import stderr
from petdino_core.errors import UsageError
lazy from petdino_core import Bank
lazy from petdino_export.exporting import export_model, export_prompts

app = typer.Typer(add_completion=False)


class NameListCommand(TyperCommand):
    """`--text cat dog` means `--text cat --text dog`. Unlike in `detect`, no argument can be a path instead."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            if expanded[-2:-1] == ["--text"] and not argument.startswith("-"):
                expanded.append("--text")
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


@app.command("export", cls=NameListCommand)
def run_export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    model: Annotated[
        str | None, typer.Option(metavar="M", help="swin-t, a .pth file, a model directory or a Hub id.")
    ] = None,
    bank_path: Annotated[
        Path | None, typer.Option("--bank", metavar="FILE", help="A bank to store. Its model is the default --model.")
    ] = None,
    text: Annotated[list[str] | None, typer.Option(metavar="NAME ...", help="Classes to store, by name.")] = None,
    prompts_only: Annotated[
        bool, typer.Option("--prompts-only", help="Replace only the prompts of the existing export at --out.")
    ] = False,
    no_text: Annotated[
        bool, typer.Option("--no-text", help="Leave out the text route: a smaller export that takes no names.")
    ] = False,
) -> None:
    """Export a model to ONNX, with the prompts as an input, to run it without torch."""
    out = out.expanduser()
    names = [name.strip() for name in text or []]
    if prompts_only and (model or no_text):
        raise UsageError("--prompts-only keeps the graphs at --out, so it takes neither --model nor --no-text.")
    bank = Bank.load(bank_path.expanduser()) if bank_path else None
    if prompts_only:
        export_prompts(out, names, bank)
        stderr.print(f"Wrote {out / 'prompts.json'}", soft_wrap=True)
        return
    model = model or (bank.model if bank else options.DEFAULT_MODEL)
    export_model(model, out, names, bank, text_route=not no_text)
    stderr.print(f"Wrote {out}, and verified each graph against the torch model.", soft_wrap=True)
