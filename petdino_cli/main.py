"""The entry point: finds commands among the plugins, and turns errors into messages and exit statuses."""

import sys
from collections import Counter
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from petdino_cli.console import enable_logging, stderr, stdout
from petdino_core import plugins
from petdino_core.errors import PetDinoError, UsageError

_INPUT_METAVARS = ("BANK", "DATASET", "FILE", "IMAGE", "S")


class PluginCommands(TyperGroup):
    """Each entry point in `petdino.commands` is a `typer.Typer`, imported when it is listed or run."""

    def list_commands(self, ctx: Any) -> list[str]:
        return plugins.list_names("commands")

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in plugins.list_names("commands"):
            return None
        try:
            plugin = plugins.load_plugin("commands", cmd_name)
        except PetDinoError as error:
            plugin = _make_failing_command(error)
        command = typer.main.get_command(plugin)
        command.name = cmd_name
        return command

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        _reject_repeated_options(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (PetDinoError, OSError) as error:
            stderr.print(f"Error: {error}", style="red", soft_wrap=True)
            raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error


def _reject_repeated_options(command: Any, arguments: list[str]) -> None:
    """The parser keeps an option's last value. That suits a setting, but would silently drop an input."""
    if isinstance(command, TyperGroup) and arguments:
        command = command.commands.get(arguments[0], command)
    counts = Counter(argument.partition("=")[0] for argument in arguments)
    for parameter in command.params:
        is_single_input = parameter.metavar in _INPUT_METAVARS and not parameter.multiple
        if is_single_input and sum(counts[name] for name in parameter.opts) > 1:
            raise UsageError(f"{parameter.opts[0]} is given more than once, and takes one value.")


def _make_failing_command(error: PetDinoError) -> typer.Typer:
    """Return a placeholder for a broken plugin, so that the other commands can still be listed."""
    placeholder = typer.Typer(add_completion=False)

    @placeholder.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
    def raise_load_error() -> None:
        """This plugin cannot be loaded; run it to see why."""
        raise error

    return placeholder


def _show_version(is_requested: bool) -> None:
    if is_requested:
        stdout.print(f"petdino {version('petdino')}")
        raise typer.Exit


app = typer.Typer(cls=PluginCommands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def petdino(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Detect objects from their names or from example boxes."""
    enable_logging()


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # The terminal's encoding may lack the characters of a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="petdino")
