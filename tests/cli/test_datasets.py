import layouts

from petdino_datasets import odinw


def get_output_rows(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_adapters_are_listed_without_arguments(petdino):
    names = {row.partition(" ")[0] for row in get_output_rows(petdino("datasets"))}
    assert {"coco", "cvat", "hf", "labelme", "lvis", "objects365", "odvg", "openimages", "v3det", "yolo"} <= names


def test_counts_and_preview_cover_every_split(petdino, tmp_path):
    root = layouts.write_roboflow(tmp_path / "set")
    (root / "train/a.png").unlink()
    (root / "valid/d.png").write_bytes(b"")
    rows = get_output_rows(petdino("datasets", root, "--sheet", tmp_path / "sheet.html"))
    assert rows[0] == f"{root}: roboflow layout"
    assert {"train 1 0 2 3", "valid 2 0 5 3", "blue 0 2", "train images not on disk, such as a.png: 1"} <= set(rows)
    page = (tmp_path / "sheet.html").read_text()
    assert page.count("<img") == 2 and "Cannot read" in page


def test_split_without_images_is_skipped_unless_requested(petdino, tmp_path):
    for image in (layouts.write_coco(tmp_path) / "train2017").iterdir():
        image.unlink()
    result = petdino("datasets", tmp_path)
    assert "val2017 2 0 5 3" in get_output_rows(result) and "2 are not on disk" in result.stderr
    petdino("datasets", tmp_path, "--split", "train", status=1)


def test_suite_lists_counts_per_member(petdino, tmp_path):
    layouts.write_odinw(tmp_path, [odinw.FOLDERS[name] for name in odinw.THIRTEEN])
    assert "pistols val 2 0 5 3" in get_output_rows(petdino("datasets", f"odinw13:{tmp_path}", "--split", "val"))
