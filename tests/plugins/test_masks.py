import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from fake_detector import FakeDetector, write_image
from fake_segmenter import FakeSegmenter, save_tiny_sam
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage
from supervision import DetectionDataset, polygon_to_mask

import petdino_masks
from petdino_core import PetDinoError, detect_folder, open_dataset
from petdino_core.data import read_image
from petdino_core.labelling import FORMATS, Box, LabelStore, UserAnnotations, accept_labels, load_segmenter
from petdino_core.labelling.mask_encodings import encode_brush_rle, encode_coco_rle, trace_polygons
from petdino_core.labelling.segmentation import choose_window
from petdino_core.structures import Mask
from petdino_masks.conversion import segment_dataset

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # From pycocotools.
NAMES = ["red", "blue"]


def write_shapes(path, size=(160, 120), is_rotated=False):
    """Draw a disc with two holes and a triangle at the top left, and a small disc that touches the bottom right."""
    image = Image.new("RGB", size)
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((10, 10, 70, 60), fill="#ff0000")
    canvas.ellipse((16, 26, 32, 42), fill="black")
    canvas.rectangle((48, 30, 60, 40), fill="black")
    canvas.polygon([(80, 20), (130, 25), (100, 70)], fill="#990000")
    canvas.ellipse((size[0] - 9, size[1] - 8, size[0] - 1, size[1] - 1), fill="#0000ff")
    if is_rotated:
        image = image.transpose(Image.Transpose.ROTATE_90)
        image.getexif()[0x0112] = 6
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=image.getexif())


def read_true_masks(path):
    labels, count = ndimage.label(np.asarray(read_image(path)).any(2))
    return [labels == label for label in range(1, count + 1)]


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def assert_same_masks(actual, image_directory, min_iou):
    """`actual` has each image's masks by its stem."""
    paths = sorted(image_directory.iterdir())
    assert sorted(actual) == [path.stem for path in paths]
    for path in paths:
        expected = read_true_masks(path)
        assert len(actual[path.stem]) == len(expected)
        for true_mask in expected:
            assert max(compute_iou(mask > 0, true_mask) for mask in actual[path.stem]) >= min_iou


def read_with_supervision(export_path, image_directory):
    if export_path.suffix == ".json":
        splits = [DetectionDataset.from_coco(str(image_directory), str(export_path))]
    elif (config_path := export_path / "data.yaml").exists():
        pairs = [(path, export_path / "labels" / path.name) for path in export_path.glob("images/*")]
        splits = [DetectionDataset.from_yolo(*map(str, (*pair, config_path))) for pair in pairs]
    else:
        splits = [DetectionDataset.from_labelme(str(export_path), str(export_path))]
    annotations = [item for split in splits for item in split.annotations.items()]
    return {Path(path).stem: detections.mask if len(detections) else [] for path, detections in annotations}


def decode_brush(data, size):
    bits = iter("".join(f"{byte:08b}" for byte in data))

    def read_integer(bit_count):
        return int("".join(next(bits) for _ in range(bit_count)), 2)

    values = np.zeros(read_integer(32), np.uint8)
    word_bits = read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    start = 0
    while start < len(values):
        assert read_integer(1), "only repeated values are written"
        end = start + 1 + read_integer(length_bits[read_integer(2)])
        values[start:end] = read_integer(word_bits)
        start = end
    assert start == len(values)
    return values.reshape(size[1], size[0], 4)[..., 3] > 0


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("masks")
    write_shapes(directory / "photos/plain.png")
    write_shapes(directory / "photos/rotated.png", (150, 110), is_rotated=True)
    write_shapes(directory / "photos/tiled.png", (700, 200))
    write_image(directory / "photos/empty.png", [])
    segmenter = FakeSegmenter()
    run_job(directory, segmenter, formats=list(FORMATS))
    assert segmenter.encoded_sizes == [(160, 120), (150, 110), (700, 200), (256, 200)]
    return directory


@pytest.fixture
def job(finished_job, tmp_path):
    return shutil.copytree(finished_job, tmp_path / "job")


@pytest.fixture(scope="module")
def tiny_sam(tmp_path_factory):
    return save_tiny_sam(tmp_path_factory.mktemp("tiny-sam"))


def run_job(directory, segmenter, **options):
    detector = FakeDetector()
    detect_folder(detector, directory / "photos", NAMES, directory / "out", segmenter=segmenter, **options)
    return detector


def read_areas(directory):
    return list(csv.DictReader((directory / "areas.csv").read_text().splitlines()))


def test_pycocotools_reads_the_exact_masks(finished_job):
    coco = COCO(finished_job / "out/coco.json")
    masks = {
        Path(item["file_name"]).stem: list(map(coco.annToMask, coco.imgToAnns[id])) for id, item in coco.imgs.items()
    }
    assert_same_masks(masks, finished_job / "photos", min_iou=1)
    areas = [coco.annToMask(annotation).sum() for annotation in coco.anns.values()]
    assert [annotation["area"] for annotation in coco.anns.values()] == areas
    assert [int(row["area"]) for row in read_areas(finished_job / "out")] == areas


@pytest.mark.parametrize("output", ["coco.json", "yolo", "labelme"])
def test_supervision_reads_each_export(finished_job, output):
    masks = read_with_supervision(finished_job / "out" / output, finished_job / "photos")
    assert_same_masks(masks, finished_job / "photos", min_iou=0.98)


def test_label_studio_has_exact_brushes_and_readable_rectangles(job):
    tasks = json.loads((job / "out/label-studio/tasks.json").read_text())
    masks = {}
    for task in tasks:
        regions = task["predictions"][0]["result"]
        masks[Path(task["data"]["image"]).stem] = [
            decode_brush(region["value"]["rle"], (region["original_width"], region["original_height"]))
            for region in regions
            if region["from_name"] == "mask"
        ]
        task["annotations"] = task.pop("predictions")
    assert_same_masks(masks, job / "photos", min_iou=1)
    assert '<BrushLabels name="mask"' in (job / "out/label-studio/config.xml").read_text()
    (job / "corrected.json").write_text(json.dumps(tasks))
    accept_labels(job / "corrected.json", run_directory=job / "out")
    assert open_dataset(job / "out").box_counts.tolist() == [0, 3, 3, 3]


def test_stored_masks_serve_other_formats_and_thresholds(job):
    segmenter = FakeSegmenter()
    assert run_job(job, segmenter, threshold=0.8, formats=["yolo"]).encodings == 0
    assert len(read_areas(job / "out")) == 6
    with_masks = (job / "out/pictures/plain.jpg").read_bytes()
    run_job(job, None, threshold=0.8)
    assert not (job / "out/areas.csv").exists()
    assert (job / "out/pictures/plain.jpg").read_bytes() != with_masks
    assert {len(line.split()) for line in next(job.glob("out/yolo/labels/*/plain.txt")).read_text().splitlines()} == {5}
    run_job(job, segmenter)
    assert len(read_areas(job / "out")) == 9
    assert segmenter.encoded_sizes == []


def test_reviewed_boxes_get_masks(job):
    boxes = [Box("=ring", [10, 10, 71, 61]), Box("nothing", [20.2, 90, 30, 100])]
    LabelStore(job / "out").save(job / "photos", {"plain.png": UserAnnotations(boxes)})
    segmenter = FakeSegmenter()
    run_job(job, segmenter)
    assert segmenter.encoded_sizes == [(160, 120)]
    rows = [(row["class"], row["score"], int(row["area"])) for row in read_areas(job / "out")[:2]]
    assert rows == [("'=ring", "", read_true_masks(job / "photos/plain.png")[0].sum()), ("nothing", "", 100)]


def test_edited_areas_are_not_lost(job):
    (job / "out/areas.csv").write_text("my notes")
    with pytest.raises(PetDinoError, match=r"areas\.csv has been edited"):
        run_job(job, FakeSegmenter())
    run_job(job, None)
    assert (job / "out/areas.csv").read_text() == "my notes"


@pytest.mark.parametrize("output", ["coco.json", "yolo", "labelme"])
def test_accepting_an_export_keeps_its_boxes_and_masks(job, output):
    with pytest.raises(PetDinoError, match="review"):
        open_dataset(job / "out" / output)
    expected = [row | {"score": ""} for row in read_areas(job / "out")]
    accept_labels(job / "out" / output)
    segmenter = FakeSegmenter()
    run_job(job, segmenter)
    assert read_areas(job / "out") == expected
    assert segmenter.encoded_sizes == []


def test_keep_labels_takes_only_the_edited_image(job):
    path = job / "out/labelme/rotated.json"
    document = json.loads(path.read_text())
    del document["shapes"][0]
    path.write_text(json.dumps(document))
    segmenter = FakeSegmenter()
    run_job(job, segmenter, formats=["labelme"], keep_labels=[path.parent], overwrite=True)
    assert [row["image"] for row in read_areas(job / "out") if not row["score"]] == ["rotated.png"] * 2
    assert segmenter.encoded_sizes == []


@pytest.mark.parametrize("seed", range(30))
def test_encodings_of_random_masks(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(1, 200, 2).tolist())
    noise = ndimage.gaussian_filter(rng.normal(size=size[::-1]), rng.uniform(2, 30))
    pixels = noise >= np.quantile(noise, rng.choice([0, 0.3, 0.6, 0.95, 1]))
    mask = Mask.from_crop(pixels, 0, 0, size)
    assert np.array_equal(mask.to_array(), pixels)
    assert encode_coco_rle(mask)["counts"].encode() == coco_mask.encode(np.asfortranarray(pixels))["counts"]
    assert np.array_equal(decode_brush(encode_brush_rle(mask), size), pixels)
    parts = [polygon_to_mask(polygon.round(), size) for polygon in trace_polygons(mask, join_parts=False)]
    assert compute_iou(np.any(parts, 0), pixels) >= 0.98
    (joined,) = trace_polygons(mask, join_parts=True)
    assert len(joined) >= 3
    assert (polygon_to_mask(joined.round(), size) & pixels).sum() >= 0.98 * pixels.sum()


def test_each_box_is_inside_its_window():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size = rng.integers(1, 6000, 2)
        box_size = np.minimum(size, 2 ** rng.uniform(0, 10, 2)).astype(int)
        top_left = rng.integers(0, size - box_size + 1)
        window = choose_window((*top_left, *(top_left + box_size)), tuple(size), 1024)
        assert (window[:2] <= top_left).all() and (top_left + box_size <= window[2:]).all()
        assert min(window) >= 0 and (window[2:] <= size).all()
        assert max(np.subtract(window[2:], window[:2])) <= max(1536, 48 * box_size.max())


@pytest.mark.parametrize("format_name", ["coco", "yolo", "labelme"])
def test_conversion_keeps_splits_and_boxes(job, format_name):
    run_job(job, None)
    accept_labels(job / "out/yolo")
    source = open_dataset(job / "out/yolo", "train")
    splits = [source, source.open_split("val")]
    segment_dataset(splits, job / "converted", FakeSegmenter(), format_name)
    masks = {}
    for split in splits:
        converted = open_dataset(job / "converted", split.split)
        assert [sample.path.name for sample in converted] == [sample.path.name for sample in split]
        assert converted.box_counts.tolist() == split.box_counts.tolist()
        directory = job / "converted" / split.split
        export_path = {"coco": directory / "coco.json", "yolo": job / "converted", "labelme": directory}[format_name]
        masks |= read_with_supervision(export_path, directory / "images")
    assert_same_masks(masks, job / "photos", min_iou=0.98)
    segmenter = FakeSegmenter()
    assert segment_dataset(splits, job / "again", segmenter, "label-studio").mask_count == 9
    assert segmenter.encoded_sizes == []


def test_segment_command_skips_an_unreadable_image(petdino, job, tiny_sam):
    accept_labels(job / "out/voc")
    (job / "out/voc/JPEGImages/plain.png").write_bytes((job / "photos/plain.png").read_bytes()[:200])
    arguments = ["segment", job / "out/voc", "--out", job / "converted", "--format", "yolo", "--mask-model", tiny_sam]
    assert "images: 3, masks: 6" in petdino(*arguments, status=3).output
    assert yaml.safe_load((job / "converted/data.yaml").read_text())["names"] == dict(enumerate(NAMES))
    assert len(read_areas(job / "converted")) == 6
    assert "is not empty" in petdino(*arguments, status=2).output


def test_detect_command_adds_masks(petdino, tmp_path, tiny_model, tiny_sam):
    write_shapes(tmp_path / "a.png")
    arguments = ["detect", tmp_path / "a.png", "--out", tmp_path / "out", "--text", "cat", "--threshold", 0]
    result = petdino(*arguments, "--model", tiny_model, "--masks", "--mask-model", tiny_sam, "--format", "coco")
    assert "areas.csv" in result.output
    annotations = json.loads((tmp_path / "out/coco.json").read_text())["annotations"]
    assert annotations
    for annotation in annotations:
        x, y, width, height = coco_mask.toBbox(annotation["segmentation"])
        left, top, box_width, box_height = annotation["bbox"]
        assert left - 1 <= x < x + width <= left + box_width + 1.5
        assert top - 1 <= y < y + height <= top + box_height + 1.5


def test_sam_encodes_a_recent_image_once(tiny_sam):
    segmenter = load_segmenter(str(tiny_sam))
    encodings = []
    segmenter._model.vision_encoder.register_forward_hook(lambda *_: encodings.append(1))
    image = Image.radial_gradient("L").convert("RGB")
    boxes = [(index, 0, 100 + index, 100) for index in range(9)]
    masks = segmenter.segment_boxes(image, boxes)
    assert segmenter.segment_boxes(image.copy(), boxes[8:]) == masks[8:]
    assert len(encodings) == 1


def test_loading_errors(tmp_path, tiny_model, tiny_sam, monkeypatch):
    with pytest.raises(PetDinoError, match="as SAM 2"):
        load_segmenter(str(tiny_model))
    damaged = shutil.copytree(tiny_sam, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(PetDinoError, match="as SAM 2"):
        load_segmenter(str(damaged)).segment_boxes(Image.new("RGB", (9, 9)), [(0, 0, 5, 5)])
    monkeypatch.setattr(petdino_masks, "find_spec", lambda name: None)
    with pytest.raises(PetDinoError, match=r"\.\[masks\]"):
        load_segmenter()
