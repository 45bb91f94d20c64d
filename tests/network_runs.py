"""Seeded passes through every module of a network, for comparing a backend with the stock modules."""

import torch

from petdino_core.checkpoints.checkpoint import read_tokenizer
from petdino_core.model.heads import PromptEmbeddings
from petdino_core.model.swin import SwinBlock
from petdino_core.model.visual_prompts import pad_examples
from petdino_core.tokenization import CaptionTokenizer


def run_both_routes(network, batch_size=1, is_padded=False):
    """Return the memory, prompts, logits and boxes of each route."""
    device = network.enhancer.level_embedding.device
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (batch_size, 90, 130, 3), dtype=torch.uint8, generator=generator).to(device)
    padding_mask = None
    if is_padded:
        padding_mask = torch.zeros(pixels.shape[:3], dtype=torch.bool, device=device)
        padding_mask[0, 70:] = padding_mask[-1, :, 100:] = True
    tokens, grid = network.extract_features(pixels, padding_mask)

    memory = network.enhancer.run_visual_route(tokens, grid)
    boxes = [list(torch.rand(2, 3, 4, generator=generator) / 2 + 0.2) for _ in range(batch_size)]
    visual_route = memory, PromptEmbeddings(network.embed_examples(tokens, memory, grid, pad_examples(boxes, device)))
    tokenizer = CaptionTokenizer(read_tokenizer(None))
    phrases = [tokenizer.tokenize_phrase(name) for name in ("cup", "tea spoon")]
    captions = tokenizer.make_captions([phrases[index % 2 :] for index in range(batch_size)], device)
    text_route = network.fuse_text(tokens, grid, network.bert(captions), captions)

    outputs = []
    for memory, prompts in visual_route, text_route:
        prediction = network.decode(memory, grid, prompts)[-1]
        outputs += [memory, prompts.vectors, prediction.compute_logits(prompts).sigmoid(), prediction.boxes]
    return outputs


def compute_gradients(network):
    """Return the gradients of a loss on a padded batch in training mode, by parameter name."""
    for module in network.train().modules():
        if isinstance(module, SwinBlock):
            module.drop_path = 0.3
    torch.manual_seed(0)
    sum(output.sin().mean() for output in run_both_routes(network, 2, is_padded=True)).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters() if parameter.grad is not None}
