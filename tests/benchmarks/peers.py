"""What the speed benchmarks share: transformers' model, eager and on OpenVINO, and measuring a fresh process."""

import hashlib
import os
import subprocess
import sys
from unittest.mock import patch

lazy import openvino
lazy import torch
lazy import transformers
lazy from transformers.models.mm_grounding_dino import modeling_mm_grounding_dino

lazy from petdino_core.files import get_cache_directory, write_atomically

# Importing openvino sends a usage event unless this is set. It also overrides any consent given earlier.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

SWIN = {
    "swin-t": {"out_indices": [2, 3, 4]},
    "swin-l": {"out_indices": [1, 2, 3, 4], "embed_dim": 192, "window_size": 12}
    | {"depths": [2, 2, 18, 2], "num_heads": [6, 12, 24, 48]},
}

# A child inherits its parent's peak memory, so a small process in between starts the one that is measured.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def build_transformers_model(size):
    config = transformers.MMGroundingDinoConfig(
        backbone_config={"model_type": "swin", **SWIN[size]},
        num_feature_levels=len(SWIN[size]["out_indices"]) + 1,
        decoder_bbox_embed_share=False,
        decoder_cls_embed_share=False,
        auxiliary_loss=True,
        dropout=0.0,
    )
    return transformers.MMGroundingDinoForObjectDetection(config)


def convert_to_openvino(model, pixels, token_ids):
    """Convert transformers' model for this image shape and caption. Its inputs and outputs stay the same.

    OpenVINO lacks the operators of the text masks and `logit`, so the masks are precomputed and `logit` is written out.
    """
    generate_masks = "generate_masks_with_special_tokens_and_transfer_map"
    masks = getattr(modeling_mm_grounding_dino, generate_masks)(token_ids, model.model.special_tokens)

    def compute_logit(x, eps):
        x = x.clamp(eps, 1 - eps)
        return (x / (1 - x)).log()

    class TupleOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixels, token_ids):
            output = self.model(pixel_values=pixels, input_ids=token_ids)
            return output.logits, output.pred_boxes

    with (
        patch.object(modeling_mm_grounding_dino, generate_masks, lambda *_, **__: masks),
        patch.object(torch.special, "logit", compute_logit),
        torch.no_grad(),
    ):
        program = torch.export.export(TupleOutput().eval(), (pixels, token_ids))
    return openvino.convert_model(program, input=[pixels.shape, token_ids.shape])


def compile_with_openvino(model, pixels, token_ids, precision=None):
    """Compile for the CPU, in `precision` such as "f32", or else in OpenVINO's default. The conversion is cached."""
    key = repr((model.config.to_json_string(), openvino.__version__, pixels.shape, token_ids.tolist()))
    directory = get_cache_directory() / "benchmarks" / f"openvino-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if not directory.exists():
        with write_atomically(directory) as temporary_directory:
            converted = convert_to_openvino(model, pixels, token_ids)
            openvino.save_model(converted, temporary_directory / "model.xml", compress_to_fp16=False)
    options = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    return openvino.Core().compile_model(directory / "model.xml", "CPU", options)


def get_openvino_precision():
    """Return OpenVINO's default precision on this CPU, such as "f32" or "bf16"."""
    return openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def measure_process(command):
    """Return its wall time in seconds, its peak resident memory in MB, and its output lines."""
    result = subprocess.run([sys.executable, "-c", _MEASUREMENT_SCRIPT, *command], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    *lines, measurements = result.stdout.splitlines()
    return *map(float, measurements.split()), lines
