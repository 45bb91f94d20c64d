"""Traces each graph into an ONNX file, and verifies the file against the stock network."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
lazy from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from petdino_core import PetDinoError
from petdino_core.checkpoints import Checkpoint
from petdino_export.graphs import Graph, make_graphs
from petdino_export.openvino_runtime import GraphRunner
from petdino_export.substitutes import substitute_modules

logger = logging.getLogger(__name__)

OPSET_VERSION = 18
TOLERANCE = 2e-3
"""The largest absolute error in a row of an output, as a fraction of the output's largest value if that exceeds 1."""
_MIN_MATCHING_QUERY_RATIO = 0.9
"""Rounding can swap near ties in query selection, which changes those queries' rows."""
_DYNAMIC_AXES = {
    "pixels": {0: "height", 1: "width"},
    "tokens": {0: "token_count"},
    "memory": {0: "token_count"},
    "example_boxes": {0: "box_count"},
    "example_labels": {0: "box_count"},
    "prompts": {0: "prompt_count"},
    "caption": {0: "caption_length"},
    "words": {0: "caption_length"},
}


def write_graphs(checkpoint: Checkpoint, prompt_kinds: frozenset[str], directory: Path) -> None:
    """Write the graphs. Each is verified on another image shape and other prompt counts than it was traced with."""
    network = checkpoint.build_network().requires_grad_(False)
    substitute_modules(network)
    stock_graphs = make_graphs(checkpoint.build_network().requires_grad_(False), prompt_kinds)
    tracing_tensors = _make_inputs((256, 352), class_count=3)
    verification_tensors = _make_inputs((301, 215), class_count=2)
    for graph, stock_graph in zip(make_graphs(network, prompt_kinds), stock_graphs, strict=True):
        logger.info("Exporting %s.onnx", graph.name)
        _write_graph(graph, tracing_tensors, directory / f"{graph.name}.onnx")
        tracing_tensors |= stock_graph.compute_outputs(tracing_tensors)
        verification_tensors |= verify_graph(stock_graph, verification_tensors, directory)


def verify_graph(stock_graph: Graph, tensors: Mapping[str, Tensor], directory: Path) -> dict[str, Tensor]:
    """Return the outputs of `stock_graph`, or raise `PetDinoError` if those of its file in `directory` differ."""
    expected_outputs = stock_graph.compute_outputs(tensors)
    inputs = {name: tensors[name] for name in stock_graph.inputs}
    actual_outputs = GraphRunner(directory).run_graph(stock_graph.name, **inputs)
    min_ratio = _MIN_MATCHING_QUERY_RATIO if "boxes" in expected_outputs else 1
    for (name, expected), actual in zip(expected_outputs.items(), actual_outputs, strict=True):
        if actual.shape == expected.shape:
            row_errors = (actual - expected).abs().amax(1) / expected.abs().max().clamp_min(1)
            if (row_errors <= TOLERANCE).sum() >= min_ratio * len(expected):
                continue
            difference = f"an error of {row_errors.max():.2g}, and the tolerance is {TOLERANCE}"
        else:
            difference = f"the shape {list(actual.shape)}, expected {list(expected.shape)}"
        raise PetDinoError(
            f"{stock_graph.name}.onnx does not match the torch model: its output {name!r} has {difference}. "
            "Nothing was written; check that the model's weights are finite, and upgrade torch and openvino."
        )
    return expected_outputs


def _write_graph(graph: Graph, tensors: Mapping[str, Tensor], path: Path) -> None:
    with _silence_exporter():
        program = torch.onnx.export(
            graph,
            tuple(tensors[name] for name in graph.inputs),
            input_names=graph.inputs,
            output_names=graph.outputs,
            dynamic_shapes=[_DYNAMIC_AXES.get(name) for name in graph.inputs],
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Its stack traces contain the paths of this installation.
    program.save(path, external_data=False)


def _make_inputs(size_hw: tuple[int, int], class_count: int) -> dict[str, Tensor]:
    """Return random pixels, two boxes for each class, and a caption with a one-token name for each."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(2 * class_count, 2, 2, generator=generator).sort(1).values
    caption = [(0, 0, 0, -1)]
    for label in range(class_count):
        caption += [(label + 3, 0, label + 1, label), (2, 1, label + 1, -1)]
    caption.append((1, 0, class_count + 1, -1))
    return {
        "pixels": torch.randint(256, (*size_hw, 3), dtype=torch.uint8, generator=generator),
        "example_boxes": corners.flatten(1),
        "example_labels": torch.arange(2 * class_count) // 2,
        "caption": torch.tensor(caption),
    }


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals. Verification detects any that matter."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
