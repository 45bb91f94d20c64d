"""Segmenters for tests: one that is exact on drawn shapes, and a tiny untrained SAM 2."""

import numpy as np
import torch
lazy import transformers

from petdino_core.labelling import Segmenter


class FakeSegmenter(Segmenter):
    """An object is the pixels in its box that are not black."""

    fingerprint = "painted"
    input_side = 256

    def __init__(self):
        self.encoded_sizes = []

    def predict(self, image, boxes):
        self.encoded_sizes.append(image.size)
        for box in boxes:
            yield np.asarray(image.crop(box)).max(2) > 13


def save_tiny_sam(directory):
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "num_attention_heads_per_stage": [1, 1, 1, 1],
        "window_size_per_stage": [8, 4, 4, 2],
        "global_attention_blocks": [],
    }
    config = transformers.Sam2Config(
        vision_config={"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32},
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32},
    )
    torch.manual_seed(0)
    transformers.Sam2Model(config).save_pretrained(directory)
    return directory
