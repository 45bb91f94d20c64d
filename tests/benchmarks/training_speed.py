"""A visual training step of Swin-T against a step of transformers' model: python tests/benchmarks/training_speed.py

Each runs in a process of its own, on the same batch, with the backbone and BERT frozen. A step is the forward pass,
matching, the losses of every layer, the backward pass, clipping and AdamW. Only petdino's includes denoising.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import peers
import weights

lazy from petdino_core.training.batches import PromptedBatch, Target
lazy from petdino_core.training.initialization import build_initial_model
lazy from petdino_core.training.objective import compute_batch_losses
lazy from petdino_core.training.prompting import CueBank
lazy from petdino_core.training.recipe import Recipe

BOXES = torch.rand(8, 4, generator=torch.Generator().manual_seed(0)) * 0.3 + torch.tensor([0.35, 0.35, 0.05, 0.05])
LABELS = torch.arange(8) % 4


def build_petdino_step(model, pixels, device):
    recipe = Recipe(model=model)
    network = build_initial_model(recipe, device).network.to(device)
    cue_bank = CueBank(4, recipe.cues_per_class, network.config.width).to(device)
    target = Target(BOXES, LABELS, [0, 1, 2, 3], example_indices=[[0, 4], [1], [2, 6], [3]])
    batch = PromptedBatch(pixels, None, [target] * len(pixels), is_text=False)
    return network, lambda: sum(terms.sum() for terms in compute_batch_losses(network, batch, recipe, cue_bank, None))


def build_transformers_step(model, pixels, device):
    network = peers.build_transformers_model("swin-t").to(device)
    network.model.backbone.requires_grad_(False)
    network.model.text_backbone.requires_grad_(False)
    tokens = torch.tensor([[101, 2452, 1012, 5572, 15642, 1012, 4937, 1012, 4026, 2422, 1012, 102]] * len(pixels))
    inputs = {"pixel_values": (pixels.permute(0, 3, 1, 2) / 58 - 2).to(device), "input_ids": tokens.to(device)}
    labels = [{"class_labels": LABELS.to(device), "boxes": BOXES.to(device)}] * len(pixels)
    return network, lambda: network(**inputs, labels=labels).loss


STEP_BUILDERS = {"petdino": build_petdino_step, "transformers": build_transformers_step}


def time_steps(arguments):
    device = torch.device(arguments.device)
    pixels = torch.randint(256, (arguments.batch, arguments.side, arguments.side * 4 // 3, 3), dtype=torch.uint8)
    network, compute_loss = STEP_BUILDERS[arguments.contender](arguments.model, pixels, device)
    parameters = [parameter for parameter in network.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)
    durations = []
    for _ in range(1 + arguments.steps):
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=arguments.precision == "bf16"):
            loss = compute_loss()
        loss.backward()
        float(torch.nn.utils.clip_grad_norm_(parameters, 0.1))
        optimizer.step()
        optimizer.zero_grad()
        durations.append(time.perf_counter() - start)
    print(statistics.median(durations[1:]), torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--side", type=int, default=480, help="the images' short side")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one warm-up step")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        return time_steps(arguments)
    with tempfile.TemporaryDirectory() as model_directory:
        weights.save_seeded_model("swin-t", Path(model_directory))
        seconds = {}
        for contender in STEP_BUILDERS:
            command = [sys.executable, *sys.argv, "--contender", contender, "--model", model_directory]
            _, resident_megabytes, lines = peers.measure_process(command)
            seconds[contender], gpu_megabytes = map(float, lines[-1].split())
            print(
                f"{contender:14}{seconds[contender]:7.2f} s per step {gpu_megabytes or resident_megabytes:7.0f} MB peak"
            )
    print(f"transformers / petdino {seconds['transformers'] / seconds['petdino']:.2f}")


if __name__ == "__main__":
    main()
