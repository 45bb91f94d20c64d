"""Inference against transformers' MM-Grounding-DINO, side by side: python tests/benchmarks/speed.py

The peer runs eagerly and, on a CPU, compiled by OpenVINO; the first run converts it and caches the result. All get the
same architecture, the same 800x1200 input and untrained weights. They alternate in each round, so that noise affects
them alike, and a figure is the median of the rounds. petdino is timed from the Pillow image to merged detections, and
the peer from prepared tensors to raw outputs.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
import peers
import weights

import petdino_core
from petdino_core.backends.onednn import supports_dtype
from petdino_core.checkpoints.checkpoint import read_tokenizer

FEW_NAMES = ["cup", "tea spoon", "saucer", "traffic light"]
_WORDS = [word for word, _ in sorted(read_tokenizer(None).get_vocab().items(), key=lambda item: item[1])[3000:3200]]
_WORDS = [word for word in _WORDS if word.isalpha()]
MANY_NAMES = [
    f"{_WORDS[i]} {_WORDS[-i - 1]}" if i < 33 else _WORDS[i] for i in range(80)
]  # 195 tokens, like COCO's names
BOX = [340, 36, 824, 570]


def make_bank(detector, image, classes):
    corners = np.random.default_rng(0).uniform(0, 600, (classes, 2))
    boxes = {f"class {number}": [[x, y, x + 200, y + 200]] for number, (x, y) in enumerate(corners)}
    return detector.prepare(boxes=boxes, example=image).bank


def load_detectors(model, device):
    """Return them by the precision requested. Where auto is fp32, one detector serves as both."""
    default = petdino_core.load(model, device)
    print(f"auto is {default.runtime.precision}, on {default.runtime.device}")
    detectors = {"auto": default, "fp32": default}
    if default.runtime.precision != "fp32":
        detectors["fp32"] = petdino_core.load(model, device, "fp32")
    if default.runtime.device.type == "cpu" and supports_dtype(torch.int8):
        detectors["int8"] = petdino_core.load(model, device, "int8")
    return detectors


def make_detection_jobs(detectors, image, workload, prompts):
    jobs = {detector: partial(detector.detect, image, prompts) for detector in detectors.values()}
    return {f"ours {precision}, {workload}": jobs[detector] for precision, detector in detectors.items()}


def make_visual_jobs(detectors, image):
    default = detectors["auto"]
    handle = default.open(image)
    shifts = itertools.count()  # A repeated box would hit the prompt cache.
    return make_detection_jobs(detectors, image, "bank of 80", make_bank(default, handle, 80)) | {
        "ours auto, bank of 1,203": partial(default.detect, image, make_bank(default, handle, 1203)),
        "ours auto, first box": partial(default.detect, image, {"cup": [BOX]}),
        "ours auto, further box": lambda: default.detect(handle, {"cup": [np.add(BOX, next(shifts)).tolist()]}),
    }


def make_peer_jobs(size, image, runtime, names, include_eager):
    peer = peers.build_transformers_model(size).to(runtime.device).eval()
    pixels = (torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 58 - 2).contiguous().to(runtime.device)
    token_ids = torch.tensor([read_tokenizer(None).encode(". ".join(names) + ". ").ids], device=runtime.device)

    def run_eagerly(use_bfloat16):
        with torch.inference_mode(), torch.autocast(runtime.device.type, torch.bfloat16, enabled=use_bfloat16):
            return peer(pixel_values=pixels, input_ids=token_ids).logits.cpu()

    def make_openvino_job(precision=None):
        compiled = peers.compile_with_openvino(peer, pixels, token_ids, precision)
        return partial(compiled, [pixels.numpy(), token_ids.numpy()])

    jobs = {}
    if include_eager:
        jobs["eager fp32"] = partial(run_eagerly, False)
        if runtime.precision == "bf16":
            jobs["eager bf16"] = partial(run_eagerly, True)
    if runtime.device.type == "cpu":
        default_precision = peers.get_openvino_precision()
        print(f"OpenVINO's default is {default_precision}")
        jobs["OpenVINO default"] = make_openvino_job()
        jobs["OpenVINO fp32"] = jobs["OpenVINO default"] if default_precision == "f32" else make_openvino_job("f32")
    return {f"{name}, {len(names)} names": job for name, job in jobs.items()}


def make_jobs(model, image, names, arguments):
    """The peer has no visual route, so ours is compared with the peer's time for `FEW_NAMES`."""
    detectors = load_detectors(model, arguments.device)
    jobs = make_detection_jobs(detectors, image, f"{len(names)} names", names)
    if names == FEW_NAMES:
        jobs |= make_visual_jobs(detectors, image)
    include_eager = arguments.eager and names == FEW_NAMES
    return jobs | make_peer_jobs(arguments.size, image, detectors["auto"].runtime, names, include_eager)


RATIOS = [
    ("OpenVINO default, 4 names", "ours auto, bank of 80"),
    ("OpenVINO default, 4 names", "ours auto, 4 names"),
    ("OpenVINO default, 80 names", "ours auto, 80 names"),
    ("OpenVINO fp32, 4 names", "ours fp32, bank of 80"),
    ("OpenVINO fp32, 4 names", "ours fp32, 4 names"),
    ("OpenVINO fp32, 80 names", "ours fp32, 80 names"),
    ("OpenVINO default, 4 names", "ours int8, bank of 80"),
    ("OpenVINO default, 4 names", "ours int8, 4 names"),
    ("OpenVINO default, 80 names", "ours int8, 80 names"),
    ("eager fp32, 4 names", "ours auto, 4 names"),
    ("eager fp32, 4 names", "ours fp32, 4 names"),
    ("eager fp32, 4 names", "ours int8, 4 names"),
    ("eager bf16, 4 names", "ours auto, 4 names"),
    ("ours auto, bank of 1,203", "ours auto, bank of 80"),
    ("ours auto, further box", "ours auto, first box"),
]


def measure_seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def compare_warm(jobs, rounds):
    """A job with two names runs once in each round."""
    times = {job: [] for job in jobs.values()}
    for job in times:
        job()
    for _ in range(rounds):
        for job, seconds in times.items():
            seconds.append(measure_seconds(job))
    medians = {name: statistics.median(times[job]) for name, job in jobs.items()}
    for name, job in jobs.items():
        print(f"{name:28}{medians[name]:7.2f} s, from {min(times[job]):.2f} to {max(times[job]):.2f}")
    for numerator, denominator in RATIOS:
        if numerator in medians and denominator in medians:
            print(f"{numerator:26} / {denominator:24}{medians[numerator] / medians[denominator]:6.2f}")


PEER_PROCESS = """
import sys, torch
from transformers import MMGroundingDinoForObjectDetection
model = MMGroundingDinoForObjectDetection.from_pretrained(sys.argv[1])
if sys.argv[2] == "run":
    with torch.inference_mode():
        model(pixel_values=torch.randn(1, 3, 800, 1200), input_ids=torch.tensor([[101, 2452, 1012, 102]]))
"""


def compare_cold(model, image, directory, size, rounds):
    """Fresh processes on the CPU: time from start to exit, and peak resident memory."""
    image.save(directory / "photo.jpg")
    make_bank(petdino_core.load(model), image, 80).save(directory / "bank.safetensors")
    peers.build_transformers_model(size).save_pretrained(directory / "peer")
    detect = ["-m", "petdino_cli", "detect", directory / "photo.jpg", "--model", model, "--device", "cpu", "--out", "-"]
    detect += ["--bank", directory / "bank.safetensors"]
    commands = {
        "ours auto, to the first result": detect,
        "ours fp32, to the first result": [*detect, "--precision", "fp32"],
        "eager, only imported and loaded": ["-c", PEER_PROCESS, directory / "peer", "load"],
        "eager, to the first result": ["-c", PEER_PROCESS, directory / "peer", "run"],
    }
    runs = [[peers.measure_process([sys.executable, *one])[:2] for one in commands.values()] for _ in range(rounds)]
    for name, (elapsed, megabytes) in zip(commands, np.median(runs, 0), strict=True):
        print(f"{name:34}{elapsed:6.2f} s {megabytes:6.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["swin-t", "swin-l"], default="swin-t")
    parser.add_argument("--model", help="our weights, of that size. Default: untrained ones.")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--no-eager", dest="eager", action="store_false", help="skip the warm eager peer, to save memory"
    )
    parser.add_argument("--only", choices=["warm", "many-names", "cold"])
    arguments = parser.parse_args()
    image = Image.open(weights.REFERENCE / "images" / "coffee.png").convert("RGB").resize((1200, 800))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model = arguments.model
        if model is None:
            weights.save_seeded_model(arguments.size, directory)
            model = directory
        for section, names in ("warm", FEW_NAMES), ("many-names", MANY_NAMES):
            if arguments.only in (None, section):
                compare_warm(make_jobs(model, image, names, arguments), arguments.rounds)
        if arguments.only in (None, "cold"):
            compare_cold(model, image, directory, arguments.size, arguments.rounds)


if __name__ == "__main__":
    main()
