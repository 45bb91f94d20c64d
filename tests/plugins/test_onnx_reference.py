"""`make test-onnx`: one export of the seeded Swin-T, on OpenVINO and on ONNX Runtime.

ONNX_RUNTIME_PYTHON names an interpreter that has onnxruntime. SWIN_T_EXPORT may name an export to reuse.
"""

import json
import os
import pickle
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from onnx_helpers import IMAGE, assert_example_matches, make_full_bank
from PIL import Image
from safetensors.torch import load_file
from weights import REFERENCE

import petdino_core
from petdino_core.structures import clean_class_name
from petdino_export import export_model, export_prompts

pytestmark = pytest.mark.onnx

CASES = json.loads((REFERENCE / "cases.json").read_text())
BOX_TOLERANCE = 1.5
SCORE_TOLERANCE = 2e-3
WORKER_SCRIPT = """
import functools, pickle, sys
import onnxruntime
get_session = functools.lru_cache(1)(onnxruntime.InferenceSession)
while sys.stdin.buffer.peek(1):
    path, inputs = pickle.load(sys.stdin.buffer)
    pickle.dump(get_session(path).run(None, inputs), sys.stdout.buffer)
    sys.stdout.flush()
"""


@pytest.fixture(scope="module")
def source(authors_file):
    return petdino_core.load(authors_file("swin-t"), "cpu", "fp32")


@pytest.fixture(scope="module")
def export_directory(authors_file, tmp_path_factory):
    if "SWIN_T_EXPORT" in os.environ:
        yield Path(os.environ["SWIN_T_EXPORT"])
        return
    directory = tmp_path_factory.mktemp("export")
    export_model(authors_file("swin-t"), directory)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module", params=["openvino", "onnxruntime"])
def exported(request, export_directory):
    detector = petdino_core.load(export_directory, "cpu")
    if request.param == "openvino":
        yield detector
        return
    command = os.environ["ONNX_RUNTIME_PYTHON"], "-c", WORKER_SCRIPT
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as worker:

        def run_graph(name, **inputs):
            arrays = {key: tensor.contiguous().numpy() for key, tensor in inputs.items()}
            pickle.dump((str(export_directory / f"{name}.onnx"), arrays), worker.stdin)
            worker.stdin.flush()
            return [torch.tensor(array) for array in pickle.load(worker.stdout)]

        detector._run_graph = run_graph
        yield detector


def set_resize(detector, short_side, long_side):
    owner, attribute = (detector.network, "config") if hasattr(detector, "network") else (detector.config, "network")
    setattr(owner, attribute, replace(getattr(owner, attribute), short_side=short_side, long_side=long_side))


def load_expected(name, request):
    directory = REFERENCE if name.endswith("small") else request.getfixturevalue("shared") / "reference"
    return load_file(directory / "expected" / f"{name}.safetensors")


def count_missing_detections(candidates, boxes, scores, labels):
    """Count the detections that are not among the candidates, at any rank."""
    same_box = torch.cdist(boxes, candidates.boxes, p=torch.inf) <= BOX_TOLERANCE
    errors = candidates.scores.T[labels] - scores[:, None]
    return int((~(same_box & (errors.abs() <= SCORE_TOLERANCE)).any(1)).sum())


def assert_best_scores(candidates, scores):
    best_scores = candidates.scores.flatten().topk(len(scores)).values
    torch.testing.assert_close(best_scores, scores, atol=SCORE_TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["checkpoint"] == "swin-t"])
def test_case_matches_reference_outputs(exported, name, request):
    case = CASES[name]
    expected = load_expected(name, request)
    set_resize(exported, *case["resize"])
    encoded = exported.encode(Image.open(REFERENCE / "images" / case["image"]).convert("RGB"))
    torch.testing.assert_close(encoded.tokens[expected["neck.rows"]], expected["neck"], atol=1e-3, rtol=0)
    if "text" in case:
        prompts = [clean_class_name(name) for name in case["text"]]
    elif "boxes" in case:
        prompts = exported.embed(encoded, [torch.tensor(boxes) for boxes in case["boxes"].values()])
        torch.testing.assert_close(prompts, expected["prompts"], atol=1e-3, rtol=0)
    else:
        prompts = load_expected(case["prompts_from"], request)["prompts"]
    (candidates,) = exported.predict(encoded, prompts)
    boxes, scores, labels = (expected[f"detections.{key}"] for key in ("boxes", "scores", "labels"))
    assert_best_scores(candidates, scores)
    missing_count = count_missing_detections(candidates, boxes, scores, labels)
    if request.node.callspec.id == "onnxruntime-t-boxes" and missing_count == 1:
        pytest.xfail("proposals 673 and 674 are 3e-6 apart and swap ranks, which moves one score by 0.0027")
    assert missing_count == 0


@pytest.mark.parametrize(("size_wh", "prompt_count"), [((211, 333), 1), ((256, 256), 80), ((400, 30), 7)])
def test_other_shapes_and_prompt_counts_match_torch(source, exported, size_wh, prompt_count):
    image = Image.open(IMAGE).convert("RGB").resize(size_wh)
    boxes = [torch.tensor([[index, 2.0, 20 + 2 * index, 28]]) for index in range(prompt_count)]
    candidates = []
    for detector in exported, source:
        set_resize(detector, min(size_wh), max(size_wh))
        encoded = detector.encode(image)
        names = [str(number) for number in range(prompt_count)]
        by_route = detector.predict(encoded, detector.embed(encoded, boxes)), detector.predict(encoded, names)
        candidates.append([next(passes) for passes in by_route])
    for actual, expected in zip(*candidates, strict=True):
        scores, pairs = expected.scores.flatten().topk(min(300, expected.scores.numel()))
        assert_best_scores(actual, scores)
        assert not count_missing_detections(actual, expected.boxes[pairs // prompt_count], scores, pairs % prompt_count)


def test_example_matches_torch_on_onnx_runtime(source, export_directory, tmp_path):
    for path in export_directory.iterdir():
        if path.name not in ("config.json", "prompts.json"):
            (tmp_path / path.name).symlink_to(path.absolute())
    config = json.loads((export_directory / "config.json").read_text())
    config["network"] |= {"short_side": 160, "long_side": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    set_resize(source, 160, 256)
    bank = make_full_bank(source)
    export_prompts(tmp_path, ["tea spoon"], bank)
    expected = source.detect(IMAGE, source.prepare(["tea spoon"], bank))
    tolerances = {"box_tolerance": BOX_TOLERANCE, "score_tolerance": SCORE_TOLERANCE}
    assert_example_matches(os.environ["ONNX_RUNTIME_PYTHON"], tmp_path, expected, **tolerances)
