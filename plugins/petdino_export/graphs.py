"""The graphs of an export, each as a module whose parameter names and `outputs` are the ONNX tensor names.

A graph's inputs come from the caller, or from the outputs of earlier graphs. Each takes one image. Boxes are
x1, y1, x2, y2 from 0 to 1, and the letters of shapes are those of `petdino_core.model`.
"""

from collections.abc import Mapping
from inspect import signature
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from petdino_core.model import Captions, ExampleBoxes, Grid, Network, PromptEmbeddings, make_grid
from petdino_core.structures import convert_to_cxcywh, convert_to_xyxy


class Graph(nn.Module):
    name: ClassVar[str]
    """The stem of its file."""
    outputs: ClassVar[tuple[str, ...]]

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    @property
    def inputs(self) -> list[str]:
        return list(signature(self.forward).parameters)

    def compute_outputs(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run it in torch, on those of `tensors` that are its inputs."""
        return dict(zip(self.outputs, self(*(tensors[name] for name in self.inputs)), strict=True))


class Backbone(Graph):
    name = "backbone"
    outputs = "tokens", "level_shapes"

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map uint8 RGB [height, width, 3] to image tokens [N, D] and each level's height and width [L, 2]."""
        tokens, grid = self.network.extract_features(pixels[None])
        return tokens[0], grid.extents[0].flip(1).long()


class Enhancer(Graph):
    name = "enhancer"
    outputs = ("memory",)

    def forward(self, tokens: Tensor, level_shapes: Tensor) -> tuple[Tensor]:
        return (self.network.enhancer.run_visual_route(tokens[None], _make_grid(level_shapes, tokens))[0],)


class PromptEncoder(Graph):
    name = "prompt_encoder"
    outputs = ("prompts",)

    def forward(
        self, tokens: Tensor, memory: Tensor, level_shapes: Tensor, example_boxes: Tensor, example_labels: Tensor
    ) -> tuple[Tensor]:
        """Map boxes [K, 4] with labels [K], counted from 0, to one prompt for each label [P, D]."""
        class_count = cast(int, example_labels.max().item()) + 1  # `int()` would fix the symbolic value.
        torch._check(class_count >= 1)
        examples = ExampleBoxes(convert_to_cxcywh(example_boxes)[None], example_labels[None], class_count)
        grid = _make_grid(level_shapes, tokens, memory)
        return (self.network.embed_examples(tokens[None], memory[None], grid, examples)[0],)


class Decoder(Graph):
    name = "decoder"
    outputs = "boxes", "scores", "features"

    def forward(self, memory: Tensor, level_shapes: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes [Q, 4], scores [Q, P] and features [Q, D] for visual prompts [P, D]."""
        embeddings = PromptEmbeddings(prompts[None])
        prediction = self.network.decode(memory[None], _make_grid(level_shapes, memory), embeddings)[-1]
        boxes = convert_to_xyxy(prediction.boxes[0]).clamp(0, 1)
        return boxes, prediction.compute_logits(embeddings)[0].sigmoid(), prediction.features[0]


class TextEncoder(Graph):
    name = "text_encoder"
    outputs = ("words",)

    def forward(self, caption: Tensor) -> tuple[Tensor]:
        """Map a caption [T, 4], whose columns are the fields of `Captions`, to BERT's output."""
        return (self.network.bert(_split_caption(caption))[0],)


class TextDecoder(Graph):
    name = "text_decoder"
    outputs = "boxes", "scores"

    def forward(self, tokens: Tensor, level_shapes: Tensor, words: Tensor, caption: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes [Q, 4], and for each name of the caption the mean score of its tokens [Q, P]."""
        grid = _make_grid(level_shapes, tokens)
        captions = _split_caption(caption)
        memory, embeddings = self.network.fuse_text(tokens[None], grid, words[None], captions)
        prediction = self.network.decode(memory, grid, embeddings)[-1]
        name_count = captions.group_ids.max().item() - 1  # [CLS] is group 0, and [SEP] is the last.
        torch._check(name_count >= 1)
        is_name_token = (torch.arange(name_count) == captions.labels.T).float()
        token_weights = is_name_token / is_name_token.sum(0).clamp_min(1)
        scores = prediction.compute_logits(embeddings)[0].sigmoid() @ token_weights
        return convert_to_xyxy(prediction.boxes[0]).clamp(0, 1), scores


def make_graphs(network: Network, prompt_kinds: frozenset[str]) -> list[Graph]:
    """Return the graphs that `prompt_kinds` need, each after those whose outputs it takes."""
    classes: list[type[Graph]] = [Backbone]
    if "visual" in prompt_kinds:
        classes += [Enhancer, PromptEncoder, Decoder]
    if "text" in prompt_kinds:
        classes += [TextEncoder, TextDecoder]
    return [graph_class(network).eval() for graph_class in classes]


def _make_grid(level_shapes: Tensor, *token_tensors: Tensor) -> Grid:
    """The checks tell the tracer how the values of `level_shapes` relate to the shapes of the tensors."""
    shapes_hw = [(height, width) for height, width in level_shapes.tolist()]
    for height, width in shapes_hw:
        torch._check(height >= 1)
        torch._check(width >= 1)
    grid = make_grid(shapes_hw, level_shapes.device)
    for tokens in token_tensors:
        torch._check(tokens.shape[0] == sum(grid.token_counts))
    return grid


def _split_caption(caption: Tensor) -> Captions:
    return Captions(*caption[None].unbind(2))
