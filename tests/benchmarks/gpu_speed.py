"""Swin-T against transformers' MM-Grounding-DINO on a GPU: python tests/benchmarks/gpu_speed.py

Both get the same architecture, untrained weights, 800x1200 images and four names. A figure is the median time of a
batch divided by its size. petdino is timed from resized pixels on the GPU to the top 300 candidates on the host, and
transformers from tensors on the GPU to its raw outputs. The last rows time `detect_folder` on JPEGs of mixed sizes,
against the network alone on those sizes.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
import peers
import weights

import petdino_core
from petdino_core.backends.deformable_kernel import sample_deformable
from petdino_core.backends.substitution import compile_layers
from petdino_core.checkpoints.checkpoint import read_tokenizer
from petdino_core.inference.postprocessing import TOP_K, select_top_k

NAMES = ["cup", "tea spoon", "saucer", "traffic light"]
IMAGE = Image.open(weights.REFERENCE / "images" / "coffee.png").convert("RGB").resize((1200, 800))
PHOTO_SIZES = [(640, 480), (640, 480), (480, 640), (640, 427), (1200, 800), (1920, 1080)]
PHOTO_COUNT = 960


def measure_milliseconds(function, round_count=7):
    durations = []
    for _ in range(2 + round_count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(1000 * (time.perf_counter() - start))
    return statistics.median(durations[2:])


def report_best_batch(label, run_batch, batch_sizes):
    start = time.perf_counter()
    per_image = {size: measure_milliseconds(partial(run_batch, size)) / size for size in batch_sizes}
    cells = "".join(f"  batch {size}: {milliseconds:6.2f}" for size, milliseconds in per_image.items())
    print(f"{label:44}{cells} ms an image ({time.perf_counter() - start:.0f} s with warm-up)", flush=True)
    return min(per_image.values())


def run_petdino(detector, resized, prompts, batch_size):
    kind = "visual" if isinstance(prompts, torch.Tensor) else "text"
    encodings = detector.encode_batch([resized] * batch_size, {kind})
    return [select_top_k(batch, TOP_K) for batch in detector.predict_batch(encodings, [prompts] * batch_size)]


def measure_petdino(model_directory):
    results = {}
    for mode, precision in ("float32", "fp32"), ("default", "auto"), ("compiled", "auto"):
        detector = petdino_core.load(model_directory, "cuda", precision)
        if mode == "compiled":
            compile_layers(detector.network)
        for route, prompts in ("bank of 80", torch.randn(80, 256)), ("4 names", NAMES):
            run_batch = partial(run_petdino, detector, detector.preprocess_image(IMAGE), prompts)
            batch_sizes = [1, 8, 16] if mode == "default" else [8, 16]
            results[f"{mode}, {route}"] = report_best_batch(f"petdino {mode}, {route}", run_batch, batch_sizes)
    return results


def measure_folder(directory):
    (directory / "photos").mkdir()

    def write_photo(index):
        IMAGE.resize(PHOTO_SIZES[index % len(PHOTO_SIZES)]).rotate(index / 3).save(directory / f"photos/{index}.jpg")

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_photo, range(PHOTO_COUNT)))
    detector = petdino_core.load(directory, "cuda")
    boxes = {f"class {index}": [[5 * index, 3 * index, 5 * index + 200, 3 * index + 200]] for index in range(80)}
    prompts = detector.prepare(boxes=boxes, example=IMAGE, tile=0)
    threshold = float(detector.detect(IMAGE, prompts, threshold=0).scores[:15].min())
    inputs = [detector.preprocess_image(IMAGE.resize(size)) for size in PHOTO_SIZES]
    batches = [partial(run_petdino, detector, x, prompts.bank.means, detector.max_batch_size) for x in inputs]
    network = statistics.mean(map(measure_milliseconds, batches)) / detector.max_batch_size
    for pictures in False, True:
        start = time.perf_counter()
        output_directory = directory / f"run-{pictures}"
        petdino_core.detect_folder(
            detector, directory / "photos", prompts, output_directory, threshold=threshold, pictures=pictures
        )
        milliseconds = 1000 * (time.perf_counter() - start) / PHOTO_COUNT
        print(
            f"folder, {pictures=}: {milliseconds:.2f} ms an image, {network / milliseconds:.0%} of the network's rate"
        )


def sample_with_kernel(module, values, shapes, shapes_list, level_starts, locations, attention_weights, im2col_step):
    """petdino's kernel in place of transformers' deformable sampling."""
    sizes_wh = shapes.flip(-1)
    points = (locations.float() * sizes_wh[:, None] + 0.5).flatten(2, 4).mT
    limits = (sizes_wh.T + 1.0)[:, None, :, None].expand(2, *locations.shape[2:5]).flatten(1)
    return sample_deformable(values, limits, points, attention_weights.float().flatten(2)).flatten(2)


def measure_transformers():
    """Return its time as installed, and in its fastest form."""
    peer = peers.build_transformers_model("swin-t").cuda().eval()
    pixels = torch.randn(16, 3, 800, 1200, device="cuda")
    token_ids = torch.tensor([read_tokenizer(None).encode(". ".join(NAMES) + ". ").ids] * 16, device="cuda")

    def run_batch(use_bfloat16, batch_size):
        with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16, enabled=use_bfloat16):
            return peer(pixel_values=pixels[:batch_size], input_ids=token_ids[:batch_size]).logits

    as_installed = report_best_batch("transformers as installed", partial(run_batch, False), [1, 8, 16])
    report_best_batch("transformers bf16", partial(run_batch, True), [8, 16])
    for module in peer.modules():
        if type(module).__name__ == "MultiScaleDeformableAttention":
            type(module).forward = sample_with_kernel
    fused = report_best_batch("transformers bf16, fused kernel", partial(run_batch, True), [8, 16])
    torch._dynamo.config.recompile_limit = 64
    for module in peer.modules():
        if type(module).__name__ in ("SwinLayer", "MMGroundingDinoEncoderLayer", "MMGroundingDinoDecoderLayer"):
            module.compile(dynamic=False)
    compiled = report_best_batch("transformers bf16, fused kernel, compiled", partial(run_batch, True), [16])
    return as_installed, min(fused, compiled)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    with tempfile.TemporaryDirectory() as directory:
        weights.save_seeded_model("swin-t", Path(directory))
        results = measure_petdino(directory)
        as_installed, fastest = measure_transformers()
        for label, duration in results.items():
            print(f"{label:24}{as_installed / duration:5.1f}x as installed {fastest / duration:5.1f}x its fastest")
        measure_folder(Path(directory))


if __name__ == "__main__":
    main()
