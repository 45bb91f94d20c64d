"""The CUDA substitutes for the network's modules. A Triton kernel is used only once it has matched the stock module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from petdino_core.backends.kernel_check import check_kernel
from petdino_core.model.deformable import DeformableAttention, TableLayout, make_table_layout
from petdino_core.model.grid import make_grid
from petdino_core.model.layers import DotProductAttention
from petdino_core.model.swin import SwinBlock
lazy from petdino_core.backends.deformable_kernel import sample_deformable
lazy from petdino_core.backends.window_kernel import attend_windows

_KERNEL_HEAD_WIDTHS = (16, 32, 64)
_MAX_LOOKUP_ELEMENTS = 2**31 - 1


class CudaDotProductAttention(DotProductAttention):
    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Excludes cuDNN, which builds a plan for every new shape."""
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return super().forward(queries, keys, values, mask)


class SplitDeformableAttention(DeformableAttention):
    def sum_rows(self, tables: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """`embedding_bag`'s CUDA gradient indexes samples times channels in int32, so large lookups are split."""
        table_count, _, term_count = indices.shape
        query_count = _MAX_LOOKUP_ELEMENTS // (table_count * term_count * tables.shape[2])
        sum_rows = super().sum_rows
        parts = zip(indices.split(query_count, dim=1), weights.split(query_count, dim=1), strict=True)
        return torch.cat([sum_rows(tables, *part) for part in parts], dim=1)


class TritonDeformableAttention(DeformableAttention):
    def project_values(self, tokens: Tensor, layout: TableLayout) -> Tensor:
        """Return [B, N, H, E]: the kernel needs no border."""
        values = self.value(tokens)
        if layout.grid.padding_mask is not None:
            values = values * ~layout.grid.padding_mask[..., None]
        return values.unflatten(-1, (self.head_count, -1))

    def sample_values(self, table: Tensor, points: Tensor, weights: Tensor, layout: TableLayout) -> Tensor:
        return sample_deformable(table, layout.limits, points, weights)


class TritonSwinBlock(SwinBlock):
    def forward(self, maps: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (maps.requires_grad or any(p.requires_grad for p in self.parameters())):
            return super().forward(maps)
        qkv, bias = self.project_qkv(maps), self.gather_position_bias()[0]
        attended = attend_windows(qkv, self.qkv.bias, bias, self.window, self.shift)
        return self.update_tokens(maps, attended, self.draw_drop_path_scales(maps))

    def project_qkv(self, maps: Tensor) -> Tensor:
        return self.qkv(self.attention_norm(maps))


def choose_substitute(module: nn.Module, device: torch.device) -> type[nn.Module]:
    if type(module) is DotProductAttention:
        return CudaDotProductAttention
    if type(module) is DeformableAttention:
        is_supported = len(module.out.weight) // module.head_count in _KERNEL_HEAD_WIDTHS
        if is_supported and check_kernel(_compare_deformable_attention, device):
            return TritonDeformableAttention
        return SplitDeformableAttention
    if type(module) is SwinBlock:
        is_supported = len(module.out.weight) // module.head_count in _KERNEL_HEAD_WIDTHS
        if is_supported and check_kernel(_compare_window_attention, device):
            return TritonSwinBlock
    return type(module)


def _compare_deformable_attention(device: torch.device) -> None:
    layout = make_table_layout(make_grid([(5, 7), (3, 4), (2, 2), (1, 1)], device), 8)
    tokens = torch.randn(2, 52, 256).to(device).requires_grad_()
    references = torch.rand(2, 52, 2).to(device)

    def run_module(module: nn.Module) -> tuple[Tensor, ...]:
        assert isinstance(module, DeformableAttention)
        with torch.enable_grad():
            output = module(tokens, references, module.project_values(tokens, layout), layout)
            return output, *torch.autograd.grad(output.square().sum(), tokens)

    _compare_modules(DeformableAttention(256, 8, 4), TritonDeformableAttention, run_module, device)


def _compare_window_attention(device: torch.device) -> None:
    maps = torch.randn(2, 9, 11, 96).to(device)
    _compare_modules(SwinBlock(96, 3, 7, 3, is_first=False), TritonSwinBlock, lambda module: module(maps), device)


def _compare_modules(
    module: nn.Module, substitute: type[nn.Module], run_module: Callable[[nn.Module], object], device: torch.device
) -> None:
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
    expected = run_module(module.to(device))
    module.__class__ = substitute
    torch.testing.assert_close(run_module(module), expected, atol=1e-2, rtol=1e-2)
