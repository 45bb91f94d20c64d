import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from fake_detector import BLUE_BOX, FakeDetector, write_image
from fake_segmenter import FakeSegmenter
from PIL import Image

from petdino_core import PetDinoError

NAMES = ['<script>alert("red")</script>', "blue"]


@pytest.fixture(scope="module")
def detections(tmp_path_factory):
    path = write_image(tmp_path_factory.mktemp("detections") / "a.png", is_rotated=True)
    return FakeSegmenter().add_masks(FakeDetector().detect(path, NAMES))


def test_masks_are_indexed_with_the_boxes(detections):
    (mask,) = detections[detections.labels == 1].masks
    assert mask.bounds == BLUE_BOX
    assert mask.area == mask.to_array().sum() == 40 * 30
    assert detections[:0].masks == ()


def test_draw_marks_an_upright_copy(detections):
    image = detections.load_image()
    original = np.array(image)
    with_masks = np.asarray(detections.draw(image))
    without_masks = np.asarray(replace(detections, masks=None).draw())
    assert np.array_equal(image, original)
    assert with_masks.shape == without_masks.shape == (120, 160, 3)
    assert (without_masks[85, 110] != original[85, 110]).any()
    assert (without_masks[85, 130] == original[85, 130]).all()
    assert (with_masks[85, 130] != original[85, 130]).any()
    assert detections[:0].draw(original, max_side=80).size == (80, 60)
    with pytest.raises(PetDinoError, match="not from a file"):
        replace(detections, image_path=None).draw()


def test_notebook_shows_the_image_and_escapes_names(detections, tmp_path):
    page = detections._repr_html_()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 2
    assert "<td>110, 70, 150, 100</td><td>1,200</td>" in page
    assert Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', page)[1]))).size == (160, 120)
    assert "<img" not in replace(detections, image_path=tmp_path / "moved.png")._repr_html_()
    assert "Detections: 0" in detections[:0]._repr_html_()
    assert detections[[0] * 50]._repr_html_().count("<tr>") == 21


def test_conversion_to_supervision(detections):
    converted = detections.to_supervision()
    assert np.array_equal(converted.xyxy, detections.boxes)
    assert np.array_equal(converted.confidence, detections.scores)
    assert converted.class_id.tolist() == detections.labels.tolist()
    assert converted["class_name"].tolist() == detections.names
    assert converted.area.tolist() == [mask.area for mask in detections.masks]
    assert converted.mask.shape == (3, 120, 160)
    assert len(detections[:0].to_supervision()) == 0
    assert replace(detections, masks=None).to_supervision().mask is None
