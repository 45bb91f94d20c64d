"""Formats the contents of metrics.json for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

_METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf")


def format_ap(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def format_title(metrics: Mapping[str, Any]) -> str:
    return f"{metrics['model']} on {metrics['dataset']} ({metrics['split']}), {metrics['protocol']}"


def format_summary_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Return a header row, then the scores, the scores without Visual-I's examples, and the paper's result."""
    rows = {f"Mean {metrics['metric']}" if "sets" in metrics else metrics["metric"]: metrics}
    if "example_ignored" in metrics:
        rows["Example object ignored"] = metrics["example_ignored"]
    if paper := metrics["paper"]:
        rows[f"The paper ({paper['benchmark']}, Table {paper['table']})"] = paper
    names = [name for name in _METRIC_NAMES if name in metrics]
    body = [[title, *(format_ap(row[name]) if name in row else "" for name in names)] for title, row in rows.items()]
    return [["", *names], *body]


def describe_conditions(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each setting that affects comparisons with other results."""
    caps = metrics["caps"]
    is_federated = "per_class" in caps
    prompts_all_classes = metrics["protocol"] != "visual-i"
    yield f"{metrics['images']:,} images, {metrics['precision']}, seed {metrics['seed']}."
    if metrics["images_without_boxes"] and prompts_all_classes and not is_federated:
        yield f"Images without a box, where every detection is a false positive: {metrics['images_without_boxes']:,}."
    if metrics["images_missing"] or metrics["images_unreadable"]:
        yield f"Excluded: {metrics['images_missing']:,} missing and {len(metrics['images_unreadable']):,} unreadable."
    if metrics["images_in_prompts"]:
        yield f"Images left out because the prompts come from them: {metrics['images_in_prompts']:,}."
    if metrics["bank"]:
        parts = ["plain (the paper's mean)" if metrics["bank"] == "plain" else "fitted (not the paper's protocol)"]
        if metrics["tile"]:
            parts.append(f"in tiles of {metrics['tile']} px")
        if metrics["negatives"]:
            parts.append(f"with {metrics['negatives']} negatives")
        if metrics["shots"]:
            source = metrics.get("prompts_from") or "each dataset's examples"
            parts.append(f"from up to {metrics['shots']} images per class of {source}")
        yield f"Bank: {', '.join(parts)}."
    scope = f"{caps['classes_per_pass']} classes" if is_federated and prompts_all_classes else "image"
    parts = [f"the top {caps['top_pairs']} (query, class) pairs per {scope}"] if caps["top_pairs"] else []
    if is_federated:
        parts.append(f"{caps['per_class']:,} detections per class over the split")
    else:
        parts.append(f"{caps['per_image_and_class']} detections per image and class (--max-detections)")
    exceeding = f" Images with more objects than that: {caps['images_over']}." if caps.get("images_over") else ""
    yield f"Caps: {'; '.join(parts)}.{exceeding}"
