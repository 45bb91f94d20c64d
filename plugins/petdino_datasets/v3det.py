"""V3Det."""

from petdino_datasets.coco import Coco


class V3Det(Coco):
    """V3Det: annotations/v3det_2023_v1_SPLIT.json and images/."""

    overrules = ("coco", "odvg")
    file_stem = r"v3det_\d+_v\d+_(?!category_tree|test_image_info)(.+)"
