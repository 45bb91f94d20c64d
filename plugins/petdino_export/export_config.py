"""The `config.json` of an export: what is fixed when the graphs are written."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from petdino_core import PetDinoError
from petdino_core.files import check_format_version
from petdino_core.inference import PromptKind
from petdino_core.model import NetworkConfig

PLUGIN = "onnx"
FORMAT_VERSION = 1
"""Of the whole directory: the graphs' inputs and outputs, `config.json` and `prompts.json`."""


class _Header(BaseModel):
    plugin: str = ""
    format_version: int = 0


class ExportConfig(_Header):
    fingerprint: str
    """That of the source model, so that its banks work."""
    prompt_kinds: Annotated[tuple[PromptKind, ...], Field(min_length=1)]
    logit_bias: FiniteFloat
    """A logit is this plus the dot product of a feature and a prompt, divided by the square root of their width."""
    network: NetworkConfig

    def save(self, directory: Path) -> None:
        (directory / "config.json").write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> ExportConfig:
        path = directory / "config.json"
        try:
            header = _Header.model_validate_json(path.read_bytes()) if path.is_file() else _Header()
            if header.plugin != PLUGIN:
                raise PetDinoError(f"{directory} is not an export; make one with petdino export --model M --out DIR.")
            check_format_version(path, header.format_version, FORMAT_VERSION)
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(map(str, detail["loc"])) or "content"
            raise PetDinoError(f"{path} has an invalid {key}: {detail['msg']}; export the model again.") from error
