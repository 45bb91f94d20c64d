"""A bounded load test of `petdino serve` on loopback: python tests/benchmarks/serving.py [--model M] [--images N]

32 clients send distinct JPEGs, and one invalid image for every two valid ones. Each response must equal `detect`'s
line for that image, or be the expected rejection. The baseline is `detect --out -` on the same images, half before the
load and half after it. Both sides are warmed up and exclude start-up; the clients share the cores with the server.
"""

import argparse
import io
import json
import random
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from folder import write_photos
from servers import make_client, start_server_process
from serving_load import Case, check_responses, make_invalid_cases, run_load

import petdino_core
from petdino_core.labelling import detect_to_stream, find_images
from petdino_core.progress import no_progress

MAX_MEGABYTES = 4


def time_detect(paths, prompts):
    """Return the seconds, and each image's record by name."""
    stream = io.StringIO()
    start = time.perf_counter()
    detect_to_stream(find_images(paths), prompts, None, stream, no_progress, share_ranks=False)
    seconds = time.perf_counter() - start
    return seconds, {record.pop("image"): record for record in map(json.loads, stream.getvalue().splitlines())}


def write_inputs(directory, count):
    """Return the paths and an example box. Sizes differ, so that a response for another image cannot pass."""
    directory.mkdir()
    boxes = []
    for index in range(count):
        boxes.append(write_photos(directory.parent / str(index), 1, (1280 + index, 960)))
        (directory.parent / str(index) / "0000.jpg").rename(directory / f"{index:04}.jpg")
    return sorted(directory.iterdir()), boxes[0]


def measure_load(options, work_directory):
    paths, box = write_inputs(work_directory / "photos", options.images)
    detector = petdino_core.load(options.model, options.device)
    prompts = detector.prepare(boxes={"coin": box}, example=paths[0])
    prompts.bank.save(bank_path := work_directory / "bank.safetensors")
    valid_cases = [Case(path.name, path.read_bytes(), 200, {}) for path in paths]
    invalid_cases = make_invalid_cases(valid_cases[0].content, MAX_MEGABYTES)
    cases = options.repeats * (valid_cases + list(islice(cycle(invalid_cases), len(paths) // 2)))
    random.Random(0).shuffle(cases)
    memory_by_quarter = [0] * 4

    server_options = "--bank", bank_path, "--max-megabytes", MAX_MEGABYTES, "--device", detector.runtime.device
    with start_server_process(*server_options) as (process, url), make_client(url) as client:

        def record_memory(completed_count):
            quarter = min(3, 4 * completed_count // len(cases))
            memory_by_quarter[quarter] = max(memory_by_quarter[quarter], psutil.Process(process.pid).memory_info().rss)

        client.post("/detect", content=valid_cases[0].content).raise_for_status()
        time_detect(paths[:1], prompts)
        first_seconds, records = time_detect(paths[::2], prompts)
        result = run_load(url, cases, options.clients, record_memory)
        second_seconds, second_records = time_detect(paths[1::2], prompts)
        start = time.perf_counter()
        client.post("/detect", content=valid_cases[0].content).raise_for_status()
        lone_seconds = time.perf_counter() - start

    records |= second_records
    for case in valid_cases:
        case.expected.update(records[case.name])
    check_responses(result)
    detect_rate = len(paths) / (first_seconds + second_seconds)
    serve_rate = options.repeats * len(paths) / result.seconds
    print(f"{len(cases)} requests from {options.clients} clients, {options.repeats * len(paths)} valid: all correct")
    print(f"images/s: detect {detect_rate:.2f}, serve {serve_rate:.2f} ({serve_rate / detect_rate:.0%})")
    print(f"a lone request: {lone_seconds:.2f} s")
    print("peak MiB in each quarter:", *(byte_count >> 20 for byte_count in memory_by_quarter))
    print_latencies("/health", result.health_latencies)
    for invalid_case in invalid_cases[: len(paths) // 2]:
        print_latencies(invalid_case.name, [seconds for case, _, seconds in result.responses if case is invalid_case])


def print_latencies(name, latencies):
    print(f"{name}: {len(latencies)} requests, median {median(latencies):.3f} s, at most {max(latencies):.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="lite")
    parser.add_argument("--device")
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3, help="How often each image is sent. No result is cached.")
    parser.add_argument("--clients", type=int, default=32)
    with tempfile.TemporaryDirectory() as work_directory:
        measure_load(parser.parse_args(), Path(work_directory))
