"""LVIS."""

from petdino_datasets.coco import Coco


class Lvis(Coco):
    """LVIS: lvis_v1_SPLIT.json beside COCO's train2017/ and val2017/. Scored by Fixed AP."""

    overrules = ("odvg",)
    file_stem = r"lvis_(?!.*image_info)(?:v[\d.]+_)?(.+?)(?:_inserted_image_name)?"
    header_pattern = r'^\s*\{\s*"(?!filename)'
