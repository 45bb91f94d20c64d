"""Open Images v6 and v7."""

import re
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path

from petdino_core import PetDinoError
from petdino_core.data import IMAGE_SUFFIXES, Adapter, Box, Category, Picture, Record, Sources
from petdino_datasets.discovery import (
    filter_by_header,
    find_image_directories,
    get_dataset_root,
    glob_paths,
    map_splits,
)
from petdino_datasets.parsing import NORMALIZED_SIZE, parse_box, parse_flag

BOX_FILE_PATTERN = re.compile(r"(?i)(?:oidv\d-)?(.+)-annotations-bbox\.csv")
FIFTYONE_BOX_FILE = "detections.csv"
REQUIRED_COLUMNS = ("ImageID", "LabelName", "IsGroupOf", "XMin", "YMin", "XMax", "YMax")


class OpenImages(Adapter):
    """Open Images v6 and v7: SPLIT-annotations-bbox.csv, class-descriptions-boxable.csv and SPLIT/.

    FiftyOne downloads it as SPLIT/labels/detections.csv, SPLIT/metadata/classes.csv and SPLIT/data/.
    """

    overrules = ("odvg",)

    def splits(self) -> Mapping[str, Path]:
        paths = glob_paths(self.location, "annotations/*.csv", "*.csv")
        named_paths = [(match[1], path) for path in paths if (match := BOX_FILE_PATTERN.fullmatch(path.name))]
        paths = glob_paths(self.location, f"labels/{FIFTYONE_BOX_FILE}", f"*/labels/{FIFTYONE_BOX_FILE}")
        paths = filter_by_header([path for path in paths if path.name.lower() == FIFTYONE_BOX_FILE], "ImageID")
        named_paths += [(path.parent.parent.name, path) for path in paths]
        return map_splits(self.location, named_paths)

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        is_fiftyone = split.name.lower() == FIFTYONE_BOX_FILE
        root = split.parent.parent if is_fiftyone else get_dataset_root(split)
        class_file_name = "metadata/classes.csv" if is_fiftyone else "*class-descriptions-boxable.csv"
        class_files = glob_paths(root, f"annotations/{class_file_name}", class_file_name)
        if not class_files:
            raise PetDinoError(f"{split} needs {class_file_name.lstrip('*')} in {root}.")
        for row in sources.rows(class_files[0]):
            if len(row) != 2:
                raise ValueError("a row is a label such as /m/01g317, a comma, and a name")
            if row[0].startswith("/"):  # v7's file has a header row.
                yield Category(row[0].strip(), row[1].strip())

        split_name = BOX_FILE_PATTERN.sub(r"\1", split.name)
        directories = find_image_directories(root, split_name)
        # FiftyOne's file covers the whole split, of which the user selected some images. The others are not missing.
        selected_ids = {path.stem for path in sources.walk(root / "data", IMAGE_SUFFIXES)} if is_fiftyone else None
        rows = sources.rows(split)
        header = [name.strip() for name in next(rows, [])]
        if not set(REQUIRED_COLUMNS) <= set(header):
            raise ValueError(f"the header row must have the comma-separated columns {', '.join(REQUIRED_COLUMNS)}")
        select_columns = itemgetter(*map(header.index, REQUIRED_COLUMNS))
        seen_image_ids = set()
        for row in rows:
            if len(row) < len(header):
                raise ValueError(f"this row has {len(row)} values, and the header {len(header)}")
            image_id, category_id, is_group, *corners = select_columns(row)
            if selected_ids is not None and image_id not in selected_ids:
                continue
            if image_id not in seen_image_ids:
                seen_image_ids.add(image_id)
                name = f"{image_id}.jpg"
                path = sources.find(f"{split_name}_{image_id[:1]}/{name}", directories)
                yield Picture(image_id, name, path, NORMALIZED_SIZE)
            yield Box(image_id, category_id, *parse_box(corners), parse_flag(is_group))
