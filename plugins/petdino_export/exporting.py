"""Writes an export's directory, or new prompts into an existing one."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from petdino_core import Bank, PetDinoError, Prompts, plugins
from petdino_core.checkpoints import Checkpoint, locate, read_checkpoint
from petdino_core.errors import UsageError
from petdino_core.files import write_atomically
from petdino_core.inference import PromptKind, get_nms_thresholds
from petdino_core.runtime import Runtime
from petdino_export.conversion import write_graphs
from petdino_export.detector import ExportedDetector
from petdino_export.export_config import FORMAT_VERSION, PLUGIN, ExportConfig
from petdino_export.openvino_runtime import require_extra

logger = logging.getLogger(__name__)


def export_model(
    model: str | Path,
    directory: str | Path,
    names: Sequence[str] = (),
    bank: Bank | None = None,
    *,
    text_route: bool = True,
) -> None:
    """Export a PET-DINO model into a new or empty `directory`, which appears only when every graph is verified.

    `names` and `bank` are stored as in `export_prompts`. Without `text_route`, the export takes no names.
    """
    require_extra("onnx", "onnxscript", "openvino")
    directory = Path(directory).resolve()
    _check_destination(directory)
    if names and not text_route:
        raise UsageError("--text needs the text route, which --no-text leaves out; give only one of them.")
    checkpoint = _read_source(str(model))
    config = _make_config(checkpoint, text_route)
    if bank:
        bank.check_fingerprint(checkpoint.fingerprint, str(model))
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        config.save(temporary_directory)
        if text_route:
            checkpoint.save_tokenizer(temporary_directory)
        if names or bank:  # Before the graphs, so that invalid prompts fail at once.
            export_prompts(temporary_directory, names, bank)
        write_graphs(checkpoint, frozenset(config.prompt_kinds), temporary_directory)


def export_prompts(directory: str | Path, names: Sequence[str] = (), bank: Bank | None = None) -> None:
    """Replace `prompts.json` in an export. It holds what a program without petdino needs to detect these classes."""
    detector = ExportedDetector(Path(directory), Runtime(torch.device("cpu"), "fp32"))
    if bank and bank.adaptation:
        logger.warning("prompts.json cannot hold the bank's adaptation. Only petdino applies it, given --bank FILE.")
        bank = bank.remove_adaptation()
    prompts = detector.prepare(names, bank)
    same_class_iou, other_class_iou = get_nms_thresholds(multi_label=False)
    content = {
        "format_version": FORMAT_VERSION,
        "fingerprint": detector.fingerprint,
        "class_names": prompts.class_names,
        "thresholds": prompts.thresholds.tolist(),
        "same_class_iou": same_class_iou,
        "other_class_iou": other_class_iou,
        "tile_size": prompts.tile_size,
        "passes": _describe_passes(detector, prompts),
    }
    with write_atomically(Path(directory) / "prompts.json", durable=True) as path:
        path.write_text(json.dumps(content) + "\n")
    if prompts.tile_size:
        logger.warning(
            "The bank needs tiles of %d pixels. --model DIR applies them, and examples/run_onnx.py does not.",
            prompts.tile_size,
        )


def _describe_passes(detector: ExportedDetector, prompts: Prompts) -> list[dict[str, Any]]:
    passes = []
    for route in prompts.routes:
        if bank := route.bank:
            assert isinstance(route.prompts, torch.Tensor)
            description = {
                "graphs": ["enhancer", "decoder"],
                "labels": route.labels.tolist(),
                "prompts": route.prompts.tolist(),
            }
            if bank.box_fit is not None:
                description["box_fit"] = bank.box_fit.tolist()
            if len(bank.negatives):
                description["negatives"] = bank.negatives.tolist()
                description["positives"] = torch.cat([bank.vectors, bank.means]).tolist()
            passes.append(description)
        else:
            assert not isinstance(route.prompts, torch.Tensor)
            for indices, caption in detector.make_captions(route.prompts):
                labels = route.labels[indices].tolist()
                graph_names = ["text_encoder", "text_decoder"]
                passes.append({"graphs": graph_names, "labels": labels, "caption": caption.tolist()})
    return passes


def _check_destination(directory: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UsageError(
            f"--out {directory} is not empty; choose a new directory, or give --prompts-only to update an export."
        )
    if directory == Path.cwd() or directory.is_mount():
        raise UsageError(f"--out {directory} cannot be replaced in one step; give a directory inside it.")


def _read_source(model: str) -> Checkpoint:
    if model != "swin-t" and model in plugins.list_names("models"):
        raise PetDinoError(f"--model {model} cannot be exported; give swin-t or other PET-DINO weights.")
    return read_checkpoint(locate(model))


def _make_config(checkpoint: Checkpoint, text_route: bool) -> ExportConfig:
    network_config = checkpoint.config
    prompt_kinds: list[PromptKind] = ["text"] if text_route else []
    if network_config.prompt_layers:
        prompt_kinds.append("visual")
    if not prompt_kinds:
        raise UsageError(f"The model {checkpoint.origin} has only the text route; leave out --no-text.")
    return ExportConfig(
        plugin=PLUGIN,
        format_version=FORMAT_VERSION,
        fingerprint=checkpoint.fingerprint,
        prompt_kinds=tuple(prompt_kinds),
        logit_bias=checkpoint.build_network().decoder.layers[-1].get_parameter("head.bias").item(),
        network=network_config,
    )
