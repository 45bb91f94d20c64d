"""The model directory format: `config.json`, `model.safetensors` and `tokenizer.json`."""

import hashlib
import json
import shutil
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
lazy from pydantic import TypeAdapter, ValidationError
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import load_file, save_file
lazy from tokenizers import Tokenizer

from petdino_core import hub
from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version, write_atomically
from petdino_core.model.config import NetworkConfig
lazy from petdino_core.model.network import Network

FORMAT_VERSION = 1
PLUGIN = "pet-dino"
BERT = "google-bert/bert-base-uncased"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    config: NetworkConfig
    tensors: dict[str, Tensor] = field(repr=False)
    """Keyed by `Network`'s parameter names."""
    origin: str
    tokenizer_file: Path | None = None
    """None selects `bert-base-uncased`'s tokenizer."""
    known_fingerprint: str | None = None
    """From the metadata of `model.safetensors`; it avoids hashing the tensors on every load."""

    @cached_property
    def fingerprint(self) -> str:
        if self.known_fingerprint:
            return self.known_fingerprint
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def build_network(self) -> Network:
        """Build a network that shares these tensors. Every name and shape must match."""
        network = Network(self.config)
        expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        mismatches = [f"{name} is missing" for name in expected_shapes if name not in self.tensors]
        for name, tensor in self.tensors.items():
            if name not in expected_shapes:
                mismatches.append(f"{name} is unexpected")
            elif tensor.shape != expected_shapes[name]:
                mismatches.append(f"{name} has shape {list(tensor.shape)}, expected {list(expected_shapes[name])}")
        if mismatches:
            summary = f"{mismatches[0]} (mismatched tensors: {len(mismatches)})"
            raise PetDinoError(f"{self.origin} does not match the network: {summary}.")
        network.load_state_dict(self.tensors, assign=True)
        return network.eval()

    def save(self, directory: Path) -> None:
        """Write a model directory. `config.json` is written last, so its presence marks a complete directory."""
        self.save_tokenizer(directory)
        with write_atomically(directory / "model.safetensors") as path:
            tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
            save_file(tensors, path, {"fingerprint": self.fingerprint})
        config_json = {"plugin": PLUGIN, "format_version": FORMAT_VERSION, "origin": self.origin}
        with write_atomically(directory / "config.json") as path:
            path.write_text(json.dumps(config_json | {"network": asdict(self.config)}, indent=2) + "\n")

    def save_tokenizer(self, directory: Path) -> None:
        with write_atomically(directory / "tokenizer.json") as path:
            # Copied as bytes, because tokenizers 0.23 cannot read a file that 1.0 saved.
            shutil.copyfile(self.tokenizer_file or hub.download_file(BERT, "tokenizer.json"), path)

    @classmethod
    def load(cls, directory: Path, config_json: dict[str, Any]) -> Checkpoint:
        """Open a model directory whose `config.json` contains `config_json`. The tensors are memory-mapped."""
        check_format_version(directory, config_json.get("format_version"), FORMAT_VERSION)
        try:
            config = TypeAdapter(NetworkConfig).validate_python(config_json.get("network"), extra="forbid")
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(map(str, ("network", *detail["loc"])))
            raise PetDinoError(
                f"{directory / 'config.json'} has an invalid {key}={detail['input']!r:.60}: {detail['msg']}."
            ) from error
        tensors = read_tensors(directory / "model.safetensors")
        with safe_open(directory / "model.safetensors", "pt") as file:
            fingerprint = (file.metadata() or {}).get("fingerprint")
        return cls(config, tensors, str(directory), find_tokenizer_file(directory), fingerprint)


def read_tokenizer(file: Path | None) -> Tokenizer:
    """Load a `tokenizer.json` with padding and truncation disabled. None selects `bert-base-uncased`'s."""
    file = file or hub.download_file(BERT, "tokenizer.json")
    content = file.read_bytes()
    try:
        tokenizer = Tokenizer.from_str(json.dumps(json.loads(content) | {"padding": None, "truncation": None}))
        # tokenizers 1.0 encodes only after `compile`. transformers requires 0.23, which has no such method.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # tokenizers 0.23 raises no narrower type
        raise PetDinoError(f"{file} is not a valid tokenizer: {error}") from error


def find_tokenizer_file(directory: Path) -> Path | None:
    """Return the path of the directory's `tokenizer.json`, or None if it has none."""
    path = directory / "tokenizer.json"
    return path if path.is_file() else None


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise PetDinoError(f"{path} is corrupt or incomplete: {error}") from error
