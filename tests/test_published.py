"""`make test-published`: checks the authors' weights. It downloads 2.3 GB once."""

import os

import pytest
import torch
from torchvision.ops import box_iou
from weights import REFERENCE

import petdino_core

pytestmark = pytest.mark.published

IMAGE = REFERENCE / "images" / "chelsea.png"
CAT_BOX = [0, 0, 420, 300]
USER_CACHE = os.environ.get("PETDINO_CACHE", "")


@pytest.fixture(scope="module", params=["fp32", "bf16"])
def detector(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PETDINO_CACHE", USER_CACHE)  # keeps the converted model
        return petdino_core.load("swin-t", precision=request.param)


@pytest.mark.parametrize("prompts", [["dog", "cat", "bicycle"], {"cat": [CAT_BOX]}], ids=["by name", "by box"])
def test_published_model_detects_the_cat(detector, prompts):
    detections = detector.detect(IMAGE, prompts)
    assert detections.names[:1] == ["cat"]
    assert box_iou(torch.tensor(detections.boxes[:1]), torch.tensor([CAT_BOX])) > 0.6
