"""ODVG, the JSON Lines format of Grounding DINO's training code."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from petdino_core.data import Adapter, Box, Category, Dropped, Picture, Record, Sources, get_split_role
from petdino_datasets.discovery import (
    filter_by_header,
    find_image_directories,
    get_dataset_root,
    glob_paths,
    map_splits,
)
from petdino_datasets.parsing import parse_box, parse_category_name, parse_id, parse_size

HEADER_PATTERN = r'(?m)^\s*\{.*"(detection"\s*:\s*\{\s*"instances|grounding"\s*:\s*\{\s*"caption)"'


class Odvg(Adapter):
    """ODVG JSON lines with a *label_map.json, and the authors' *_odvg_16.json lists of prompts."""

    uses_image_root = True

    def splits(self) -> Mapping[str, Path]:
        paths = glob_paths(self.location, "annotations/*.json*", "*.json*")
        paths = filter_by_header([path for path in paths if path.suffix.lower() in (".json", ".jsonl")], HEADER_PATTERN)
        roles = [get_split_role(path.stem) for path in paths]
        names = [
            role if role and roles.count(role) == 1 else path.stem for role, path in zip(roles, paths, strict=True)
        ]
        return map_splits(self.location, zip(names, paths, strict=True))

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        # A prompt list has the category ids of the data set that it was sampled from, and a line per image and class.
        is_prompt_list = re.search(r"_odvg_\d+$", split.stem) is not None
        label_map = {} if is_prompt_list else _read_label_map(split.parent, sources)
        split_name = "train" if is_prompt_list else get_split_role(split.stem) or split.stem
        directories = find_image_directories(get_dataset_root(split), split_name)
        if root := sources.image_root:
            directories = [*find_image_directories(root, split_name), *directories, *glob_paths(root, "export/")]
        class_names: dict[int | str, str] = {}
        for image_id, item in enumerate(sources.json_lines(split)):
            if "grounding" in item and "detection" not in item:
                yield Dropped("images with a caption in place of classes")
                continue
            name = item["filename"].replace("\\", "/")
            size = parse_size(item.get("width"), item.get("height"))
            yield Picture(image_id, name, sources.find(name, directories), size)
            for instance in (item.get("detection") or {}).get("instances") or ():
                label = parse_id(instance["label"])
                class_name = instance.get("category")
                class_names.setdefault(label, str(label if class_name is None else class_name))
                yield Box(image_id, label, *parse_box(instance["bbox"]))
        class_names = label_map or class_names
        yield from (Category(label, class_names[label], borrowed=is_prompt_list) for label in sorted(class_names))


def _read_label_map(directory: Path, sources: Sources) -> dict[int | str, str]:
    """Return the class names by label, or an empty map if `directory` has no label map."""
    paths = glob_paths(sources.watch(directory), "*label_map*.json")
    if len(paths) > 1:
        raise ValueError(f"keep only one label map here, not {' and '.join(path.name for path in paths)}")
    names = sources.json(paths[0]) if paths else {}
    return {int(label): parse_category_name(label, name) for label, name in names.items()}
