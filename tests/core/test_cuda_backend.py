"""The CUDA substitutes compute what the stock modules compute. Without a GPU, Triton's interpreter runs the kernels."""

import logging
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import network_runs
import numpy as np
import pytest
import torch
import weights
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import petdino_core
from petdino_core import pet_dino
from petdino_core.backends import cuda_layers, nms, optimize_network
from petdino_core.backends.cuda_transfer import enlarge_pixels
from petdino_core.backends.substitution import cache_geometry, compile_layers
from petdino_core.inference import detect_batch
from petdino_core.model.config import SwinConfig
from petdino_core.model.deformable import DeformableAttention, make_table_layout
from petdino_core.model.grid import make_grid
from petdino_core.model.swin import SwinBlock
from petdino_core.pet_dino import PetDino
from petdino_core.runtime import Runtime
from petdino_core.structures.boxes import compute_nms_mask

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
pytest.importorskip("triton")

KERNEL_CONFIG = replace(weights.TINY, swin=SwinConfig(width=16, depths=(1, 2, 2, 1), heads=(1, 1, 2, 4)), width=64)
"""The tiny network, with heads wide enough for the kernels."""
COMPILE_KERNELS = """
import sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from petdino_core.backends.deformable_kernel import deformable_kernel
from petdino_core.backends.nms_kernel import nms_kernel
from petdino_core.backends.window_kernel import window_kernel

def compile_kernel(kernel, types, **constants):
    types = types.replace("default", "fp32" if sys.argv[1] == "75" else "bf16")
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    print(len(triton.compile(ASTSource(kernel, signature, constants), target).asm["cubin"]))

types = "*default *fp32 *fp32 *fp32 *default *fp32 *fp32 *fp32 i32 i32"
for backward in False, True:
    compile_kernel(deformable_kernel, types, H=8, L=5, P=4, E=32, BLOCK_Q=16, BACKWARD=backward)
compile_kernel(window_kernel, "*default *default *fp32 *default i32 i32 i32 i32", E=32, WINDOW=7, BLOCK=64)
compile_kernel(nms_kernel, "*fp32 *i64 *i1 i32 fp32 fp32", BLOCK=1024)
"""


def randomize_parameters(module):
    for parameter in module.parameters():
        parameter.detach().normal_(std=0.3)
    return module.to(DEVICE)


@pytest.mark.parametrize(("seed", "level_count", "is_padded"), [(0, 4, False), (1, 5, True), (2, 1, False)])
def test_deformable_kernel_and_its_gradients_equal_stock_module(seed, level_count, is_padded):
    torch.manual_seed(seed)
    shapes = [tuple(shape) for shape in torch.randint(2, 7, (level_count, 2)).tolist()]
    padding_mask = (torch.arange(32) > 20).expand(2, 32, 32).to(DEVICE) if is_padded else None
    layout = make_table_layout(make_grid(shapes, DEVICE, padding_mask), 2)
    attention = randomize_parameters(DeformableAttention(32, 2, level_count))
    tokens = torch.randn(2, sum(layout.grid.token_counts), 32).to(DEVICE).requires_grad_()
    queries = torch.randn(2, 19, 32).to(DEVICE).requires_grad_()
    boxes = (torch.rand(2, 19, 4) * 1.6 - 0.3).to(DEVICE)  # Many points lie outside the map.

    def run_attention(module_class):
        attention.__class__ = module_class
        output = attention(queries, boxes, attention.project_values(tokens, layout), layout)
        return output, torch.autograd.grad(output.square().sum(), (tokens, queries))

    expected = run_attention(DeformableAttention)
    torch.testing.assert_close(run_attention(cuda_layers.TritonDeformableAttention), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_reference_affects_only_its_own_query():
    torch.manual_seed(0)
    layout = make_table_layout(make_grid([(4, 5)], DEVICE), 2)
    attention = randomize_parameters(cuda_layers.TritonDeformableAttention(32, 2, 1))
    tokens, points = torch.randn(1, 20, 32).to(DEVICE), torch.rand(1, 20, 2).to(DEVICE)
    points[0, 7] = torch.nan
    output = attention(tokens, points, attention.project_values(tokens, layout), layout)
    assert output[0].isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(("window", "shift", "size_hw"), [(7, 0, (7, 14)), (7, 3, (9, 11)), (12, 6, (13, 5))])
def test_window_kernel_equals_stock_block(window, shift, size_hw):
    torch.manual_seed(0)
    block = randomize_parameters(SwinBlock(32, 2, window, shift, is_first=False)).requires_grad_(False)
    maps = torch.randn(2, *size_hw, 32).to(DEVICE)
    expected = block(maps)
    block.__class__ = cuda_layers.TritonSwinBlock
    torch.testing.assert_close(block(maps), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("seed", "box_count", "other_class_iou"), [(0, 60, 0.7), (1, 1100, 0.5), (2, 1, 1.0)])
def test_nms_kernel_equals_stock_nms(seed, box_count, other_class_iou):
    torch.manual_seed(seed)
    corners = torch.randint(6, (2, box_count, 2)).float()  # Whole coordinates give IoUs equal to the thresholds.
    boxes = torch.cat([corners, corners + torch.randint(6, 12, corners.shape)], dim=2)
    inputs = boxes, torch.randint(3, (2, box_count)), torch.rand(2, box_count) < 0.9
    actual = nms.suppress_boxes(*(tensor.to(DEVICE) for tensor in inputs), 0.5, other_class_iou)
    assert torch.equal(actual.cpu(), compute_nms_mask(*inputs, 0.5, other_class_iou))
    assert nms.check_kernel(nms._compare_nms, DEVICE)


def test_enlarged_pixels_equal_pillows():
    rng = np.random.default_rng(0)
    for size, enlarged_size in [[[640, 480], [1067, 800]], *np.sort(rng.integers(1, 60, (50, 2, 2)), 1).tolist()]:
        pixels = rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
        expected = Image.fromarray(pixels).resize(enlarged_size, Image.Resampling.BILINEAR)
        assert np.array_equal(enlarge_pixels(torch.from_numpy(pixels).to(DEVICE), enlarged_size).cpu(), expected)


@torch.no_grad()
def test_cached_geometry_follows_the_image_shape():
    stock, cached = (weights.make_random_checkpoint(weights.TINY).build_network() for _ in range(2))
    cache_geometry(cached)
    for shape in (1, 64, 96), (1, 96, 64), (2, 64, 96):
        inputs = torch.randint(256, (*shape, 3), dtype=torch.uint8), torch.randn(shape[0], 3, weights.TINY.width)
        torch.testing.assert_close(cached(*inputs), stock(*inputs), atol=0, rtol=0)
    assert cached.enhancer.make_geometry.cache_info().hits == cached.decoder.make_layout.cache_info().hits == 1


def test_only_a_long_job_on_a_gpu_compiles(tiny_model, monkeypatch):
    compiled = []
    monkeypatch.setattr(pet_dino, "compile_layers", compiled.append)
    monkeypatch.setattr(pet_dino, "can_compile", lambda _: True)
    detector = petdino_core.load(tiny_model, "cpu")
    detector.optimize_for_job(100_000)
    detector.runtime = Runtime(torch.device("cuda:0"), "bf16")
    detector.optimize_for_job(5_000)
    assert not compiled
    for _ in range(2):
        detector.optimize_for_job(100_000)
    assert compiled == [detector.network]


def test_split_lookup_equals_whole_lookup(monkeypatch):
    monkeypatch.setattr(cuda_layers, "_MAX_LOOKUP_ELEMENTS", 500)
    torch.manual_seed(0)
    inputs = torch.randn(3, 10, 4), torch.randint(30, (3, 50, 8)), torch.rand(3, 50, 8)
    actual = cuda_layers.SplitDeformableAttention(32, 2, 1).sum_rows(*inputs)
    torch.testing.assert_close(actual, DeformableAttention(32, 2, 1).sum_rows(*inputs))


def test_kernel_that_fails_its_check_is_replaced_by_the_stock_operator(monkeypatch, caplog):
    monkeypatch.setattr(cuda_layers, "attend_windows", lambda qkv, *_: qkv[..., : qkv.shape[3] // 3])
    cuda_layers.check_kernel.cache_clear()
    block = SwinBlock(96, 3, 7, 0, is_first=False)
    with caplog.at_level(logging.WARNING):
        assert [cuda_layers.choose_substitute(block, DEVICE) for _ in range(2)] == [SwinBlock, SwinBlock]
    assert ["failed its check" in message for message in caplog.messages] == [True]
    monkeypatch.undo()
    cuda_layers.check_kernel.cache_clear()
    assert cuda_layers.choose_substitute(block, DEVICE) is cuda_layers.TritonSwinBlock


@torch.no_grad()
def test_twenty_shapes_compile_each_layer_at_most_twice(monkeypatch):
    """The kernels are opaque to the compiler, so cheap functions with the same output shapes replace them."""
    monkeypatch.setattr(cuda_layers, "check_kernel", lambda *_: True)
    monkeypatch.setattr(cuda_layers, "attend_windows", lambda qkv, *_: qkv[..., : qkv.shape[3] // 3].clone())
    monkeypatch.setattr(
        cuda_layers, "sample_deformable", lambda values, _, points, __: values[:, :1] * points[:, :, :1, :1]
    )
    network = weights.make_random_checkpoint(KERNEL_CONFIG).build_network()
    optimize_network(network, torch.device("cuda"))
    counts = Counter()

    def count_compilation(graph, inputs):
        widths = tuple(tuple(x.shape) for x in inputs if isinstance(x, torch.nn.Parameter))
        counts[widths] += 1
        return graph.forward

    compile_layers(network, count_compilation)
    for index in range(20):
        batch_size = 8 - index % 8
        pixels = torch.zeros(batch_size, 70 + 9 * index, 250 - 7 * index, 3, dtype=torch.uint8)
        network(pixels, torch.ones(batch_size, 3 + index, KERNEL_CONFIG.width))
    torch.compiler.reset()
    assert len(counts) == 12 and max(counts.values()) <= 2, counts.values()


class FakeGpuMode(TorchDispatchMode):
    """Inside `FakeTensorMode`, keeps CPU tensors real. Each copy to the host is counted, and gives zeros."""

    host_copy_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = kwargs.get("device")
        is_fake = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        if is_fake and operator is torch.ops.aten._to_copy.default and device == torch.device("cpu"):
            self.host_copy_count += 1
            with unset_fake_temporarily():
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        with nullcontext() if is_fake or (device and device.type == "cuda") else unset_fake_temporarily():
            return operator(*args, **kwargs)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_batch_reaches_the_host_in_one_copy_on_a_fake_gpu(monkeypatch, precision):
    """Fake tensors need no GPU. Mixing their devices raises, and so does reading a value on the host."""
    for module in cuda_layers, nms:
        monkeypatch.setattr(module, "check_kernel", lambda *_: True)
    monkeypatch.setattr(
        pet_dino, "upload_resized_image", lambda _, size, device: torch.empty(*size[::-1], 3, device=device).byte()
    )
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, _: module)  # It cannot swap fake parameters.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(ThreadPoolExecutor, "map", lambda _, function, items, **__: map(function, items))
    checkpoint = weights.make_random_checkpoint(KERNEL_CONFIG)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake_mode, FakeGpuMode() as gpu_mode:
        tensors = {name: fake_mode.from_tensor(tensor).to("cuda:0") for name, tensor in checkpoint.tensors.items()}
        checkpoint = replace(checkpoint, tensors=tensors, known_fingerprint="fake")
        detector = PetDino(checkpoint, Runtime(torch.device("cuda:0"), precision))
        detector.name = "swin-t"
        assert detector.runtime.run_inference(lambda: torch.is_autocast_enabled("cuda")) == (precision == "bf16")
        images = [detector.open(Image.new("RGB", (160, 120))) for _ in range(3)]
        bank = detector.prepare(boxes={"cup": [[9, 9, 70, 70]]}, example=images[0], negatives=[[80, 9, 150, 70]])
        for prompts in bank, detector.prepare(["cup", "saucer", "tea spoon"]):
            for multi_label in False, True:
                gpu_mode.host_copy_count = 0
                assert len(detect_batch(images, prompts, multi_label=multi_label)) == 3
                assert gpu_mode.host_copy_count == 1
            encodings = detector.encode_batch([detector.preprocess_image(images[0].load_pixels())], {"visual"})
            (batch,) = detector.predict_batch(encodings, [prompts.routes[0].prompts])
            assert batch.scores.is_cuda and batch.scores.dtype == batch.boxes.dtype == torch.float32


@pytest.mark.parametrize("architecture", [75, 80, 90, 100])
def test_kernels_compile_for_architecture(architecture):
    command = [sys.executable, "-c", COMPILE_KERNELS, str(architecture)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert [int(size) > 1000 for size in result.stdout.split()] == [True] * 4, result.stderr


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a CUDA GPU")
def test_optimized_network_equals_stock_network_without_synchronizing():
    stock, optimized = (weights.make_random_checkpoint(KERNEL_CONFIG).build_network().to(DEVICE) for _ in range(2))
    optimize_network(optimized, DEVICE)
    assert {cuda_layers.TritonSwinBlock, cuda_layers.TritonDeformableAttention} <= set(map(type, optimized.modules()))
    with torch.no_grad():
        expected = network_runs.run_both_routes(stock, 2, is_padded=True)
        torch.testing.assert_close(
            network_runs.run_both_routes(optimized, 2, is_padded=True), expected, atol=1e-4, rtol=0
        )
        inputs = torch.zeros(2, 90, 130, 3, dtype=torch.uint8, device=DEVICE), torch.ones(2, 3, 64, device=DEVICE)
        try:
            torch.cuda.set_sync_debug_mode("error")
            optimized(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    expected, actual = (network_runs.compute_gradients(network) for network in (stock, optimized))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a CUDA GPU")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_list_of_images_on_a_gpu_equals_the_cpu(tmp_path, is_compiled):
    weights.make_random_checkpoint(KERNEL_CONFIG).save(tmp_path)
    photo = Image.open(weights.REFERENCE / "images" / "coffee.png")
    images = [photo.resize(size) for size in [(60, 40), (600, 400), (50, 70)] * 4]
    detectors = [petdino_core.load(tmp_path, device, "fp32") for device in ("cpu", "cuda")]
    if is_compiled:
        detectors[1].optimize_for_job(100_000)
    for prompts in {"cup": [[5, 5, 40, 30]]}, ["cup", "spoon"]:
        for expected, actual in zip(*(detector.detect(images, prompts, 0) for detector in detectors), strict=True):
            np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=1e-3)
