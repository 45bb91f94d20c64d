"""Run an export with NumPy, Pillow, and ONNX Runtime or OpenVINO alone: python run_onnx.py EXPORT_DIRECTORY IMAGE"""

import json
import os
import sys
from importlib import import_module, util
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")  # Both send telemetry by default.
runtime = import_module("onnxruntime" if util.find_spec("onnxruntime") else "openvino")


def run_graph(path, tensors):
    if runtime.__name__ == "openvino":
        model = runtime.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        outputs = model({name: tensors[name] for port in model.inputs for name in port.names & tensors.keys()})
        return {name: value for port, value in outputs.items() for name in port.names}
    session = runtime.InferenceSession(path)
    outputs = session.run(None, {port.name: tensors[port.name] for port in session.get_inputs()})
    return {port.name: value for port, value in zip(session.get_outputs(), outputs, strict=True)}


def apply_nms(rows, settings):
    """Return the indices, best first, of the rows (x1, y1, x2, y2, score, label) that no better one overlaps."""
    areas = (rows[:, 2:4] - rows[:, :2]).prod(1)
    kept = []
    for index in np.argsort(-rows[:, 4], kind="stable"):
        sides = np.minimum(rows[kept, 2:4], rows[index, 2:4]) - np.maximum(rows[kept, :2], rows[index, :2])
        overlaps = sides.clip(0).prod(1)
        limits = np.where(rows[kept, 5] == rows[index, 5], settings["same_class_iou"], settings["other_class_iou"])
        if areas[index] > 0 and (overlaps <= limits * (areas[kept] + areas[index] - overlaps)).all():
            kept.append(index)
    return kept


directory = Path(sys.argv[1])
network = json.loads((directory / "config.json").read_bytes())["network"]
settings = json.loads((directory / "prompts.json").read_bytes())
if settings["tile_size"]:
    sys.exit(f"tile_size is {settings['tile_size']}, and this example does not tile; use petdino detect --model DIR.")
image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
scale = min(network["long_side"] / max(image.size), network["short_side"] / min(image.size))
pixels = np.array(image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.BILINEAR))
tensors = run_graph(directory / "backbone.onnx", {"pixels": pixels})

tables = []
for step in settings["passes"]:
    tensors.update(prompts=np.float32(step.get("prompts", [])), caption=np.int64(step.get("caption", [])))
    for name in step["graphs"]:
        tensors |= run_graph(directory / f"{name}.onnx", tensors)
    boxes = tensors["boxes"]
    if "box_fit" in step:
        shifts, log_scales = np.hsplit(tensors["features"] @ step["box_fit"][:-1] + step["box_fit"][-1], [4])
        boxes += (shifts * np.exp(log_scales.clip(max=0))).clip(-0.45, 0.45) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    labels = np.take(step["labels"], tensors["scores"].argmax(1))
    rows = np.column_stack([boxes.clip(0, 1) * np.tile(image.size, 2), tensors["scores"].max(1), labels])
    kept = np.array(apply_nms(rows, settings), int)
    if "negatives" in step:
        nearest = (tensors["features"][kept] @ np.transpose(step["negatives"] + step["positives"])).argmax(1)
        kept = kept[nearest >= len(step["negatives"])]
    tables.append(rows[kept])

rows = np.concatenate(tables)
for *box, score, label in rows[apply_nms(rows, settings)].tolist():
    if score >= settings["thresholds"][int(label)]:
        print(json.dumps({"name": settings["class_names"][int(label)], "score": score, "box": box}))
