"""Generates the reference pages from the code: `make docs`. A test fails when they are out of date."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic import BaseModel

from petdino_cli.main import app
from petdino_core.training.recipe import Recipe

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def format_default(parameter):
    if parameter.required:
        return "required"
    if parameter.default in (None, "") or isinstance(parameter.default, bool):
        return ""
    return f"`{parameter.default}`"


def format_command_sections(command, name):
    if hasattr(command, "list_commands"):
        for child in command.list_commands(None):
            yield from format_command_sections(command.get_command(None, child), f"{name} {child}")
        return
    rows, arguments = [], []
    for parameter in command.params:
        annotation = parameter.type_descriptor.annotation
        choices = "\\|".join(get_args(annotation)) if get_origin(annotation) is Literal else ""
        is_flag = getattr(parameter, "is_flag", False)
        value = "" if is_flag else parameter.metavar or choices or parameter.name.upper()
        if parameter.param_type_name == "argument":
            arguments.append(usage := value)
        else:
            usage = f"{' / '.join(parameter.opts + parameter.secondary_opts)} {value}".strip()
        rows.append(f"| `{usage}` | {format_default(parameter)} | {parameter.help or ''} |")
    table = "\n".join(["| | Default | |", "|---|---|---|", *rows])
    yield f"## {' '.join([name, *arguments])}\n\n{command.help}\n\n{table}\n"


def format_field_rows(settings_type, prefix=""):
    for name, field in settings_type.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from format_field_rows(type(field.default), f"{name}.")
        else:
            default = json.loads(json.dumps(field.default), parse_float=lambda text: round(float(text), 4))
            default_cell = "" if default is None else f"`{json.dumps(default)}`"
            yield f"| `{prefix}{name}` | {default_cell} | {field.description} |\n"


def render_pages():
    statuses = "Exit status: 0 done; 1 failed; 2 wrong usage; 3 done, with files skipped."
    commands = f"# Commands\n\n{statuses} Progress and messages go to standard error.\n\n"
    fields = (
        "# Recipe fields\n\nThe defaults are the paper's; [a recipe](training.md#recipes) changes some of them.\n\n"
    )
    return {
        DOCS_DIRECTORY / "commands.md": commands
        + "\n".join(format_command_sections(typer.main.get_command(app), "petdino")),
        DOCS_DIRECTORY / "recipe-fields.md": fields
        + "| Field | Default | |\n|---|---|---|\n"
        + "".join(format_field_rows(Recipe)),
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text)
