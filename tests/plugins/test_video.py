"""`petdino detect` on videos: outputs, resuming, and the protection of users' files."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import trackers
from fake_detector import FakeDetector, write_image
from fake_segmenter import FakeSegmenter
from pycocotools import mask as coco_mask
from video_clips import render_conveyor, write_clip

import petdino_core
from petdino_core import labelling
from petdino_video import Video, detect_videos, installation, read_frame

FRAME_COUNT = 44
"""Red squares enter at frames 0, 20 and 40, and blue ones at 0 and 40."""
COMMAND = "detect", "clip.mp4", "--out", "out", "--text", "red", "blue"
QUICK_COMMAND = *COMMAND, "--stride", 2, "--no-pictures"


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    images = render_conveyor(FRAME_COUNT, (160, 104))
    return write_clip(tmp_path_factory.mktemp("video") / "clip.mp4", images, movflags="faststart")


@pytest.fixture
def detector(clip_path, tmp_path, monkeypatch):
    """Work in a directory that holds clip.mp4, with one `FakeDetector` for every command."""
    detector = FakeDetector()
    monkeypatch.setattr(petdino_core, "load", lambda *_, **__: detector, raising=False)
    monkeypatch.chdir(tmp_path)
    shutil.copy(clip_path, tmp_path)
    return detector


def read_lines(path="out/videos/clip/detections.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_rows(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def test_outputs_describe_the_same_tracks(petdino, detector):
    result = petdino(*COMMAND, "--line", "80,0,80,104", "--format", "mot", "cvat-video")
    assert "5 objects in 44 frames of 1 video." in result.stdout
    lines = read_lines()
    assert [(line["video"], line["frame"], line["time"]) for line in lines] == [
        ("clip.mp4", index, index / 10) for index in range(FRAME_COUNT)
    ]
    rows = [(line["frame"], row) for line in lines for row in line["detections"]]
    assert {row["track_id"] for _, row in rows} == {1, 2, 3, 4, 5}
    red_count = sum(row["label"] == "red" for _, row in rows)
    assert read_rows("out/videos/counts.csv") == [
        ["video", "class", "objects", "detections", "line 1 left", "line 1 right", "problem"],
        ["clip.mp4", "red", "3", str(red_count), "0", "2", ""],
        ["clip.mp4", "blue", "2", str(len(rows) - red_count), "1", "0", ""],
    ]
    assert sorted(row[1:3] for row in read_rows("out/videos/clip/tracks.csv")[1:]) == [
        *(["blue", "0"], ["blue", "40"], ["red", "0"], ["red", "20"], ["red", "40"])
    ]
    crossings = read_rows("out/videos/clip/crossings.csv")[1:]
    assert [(int(row[0]), row[5]) for row in crossings if row[3] == "red"] == [
        (pytest.approx(15.5, abs=0.5), "right"),
        (pytest.approx(35.5, abs=0.5), "right"),
    ]

    expected = sorted([frame, row["track_id"], *row["box"]] for frame, row in rows)
    mot_rows = [
        [number - 1, track_id, x, y, x + width, y + height]
        for number, frame in trackers.load_mot_file("out/videos/clip/mot.txt").items()
        for track_id, (x, y, width, height) in zip(frame.ids, frame.boxes, strict=True)
    ]
    assert sorted(mot_rows) == expected
    tracks = ElementTree.parse("out/videos/clip/cvat.xml").findall("track")
    cvat_rows = [
        [int(box.get("frame")), int(track.get("id")), *(float(box.get(key)) for key in ("xtl", "ytl", "xbr", "ybr"))]
        for track in tracks
        for box in track.findall("box[@outside='0']")
    ]
    assert sorted(cvat_rows) == expected
    assert [len(track.findall("box[@outside='1']")) for track in tracks] == [1, 1, 0, 0, 0]

    annotated = list(Video("out/videos/clip/annotated.webm").iterate_frames())
    assert [round(frame.time, 3) for frame in annotated] == [line["time"] for line in lines]
    assert np.asarray(annotated[5].to_image())[60, 80].min() > 200  # The line.


def test_example_boxes_are_on_any_frame(petdino, detector):
    command = "detect", "clip.mp4", "--out", "-", "--stride", 2, "--box", "square=90,20,120,50", "--example-frame"
    by_index = petdino(*command, 20).stdout
    assert {row["track_id"] for line in by_index.splitlines() for row in json.loads(line)["detections"]} == {1, 2, 3}
    assert petdino(*command, "2.05s").stdout == by_index
    assert [path.name for path in Path().iterdir()] == ["clip.mp4"]


def test_bank_thresholds_decide_the_objects(detector):
    bank = detector.prepare(boxes={"square": (10, 10, 40, 50)}, example=write_image(Path("a.png"))).bank
    bank = bank.with_thresholds({"square": 0.995})
    options = {"stride": 2, "draw": False}
    assert detect_videos(detector, "clip.mp4", bank, "out", **options)[0].counts["objects"] == {"square": 0}
    (summary,) = detect_videos(detector, "clip.mp4", bank, "out", threshold=0.9, **options)
    assert (summary.counts["objects"], summary.reused_count) == ({"square": 3}, 22)


def test_masks_are_stored_exported_and_drawn(petdino, detector, monkeypatch):
    segmenter = FakeSegmenter()
    monkeypatch.setattr(labelling, "load_segmenter", lambda *_: segmenter, raising=False)
    command = *COMMAND, "--stride", 10
    petdino(*command)
    plain_pixel = read_frame("out/videos/clip/annotated.webm", 1).getpixel((55, 40))
    petdino(*command, "--masks")
    petdino(*command, "--masks", "--format", "mot")
    assert len(segmenter.encoded_sizes) == 5
    for row in read_lines()[1]["detections"]:
        x, y, width, height = coco_mask.toBbox(row["mask"])
        assert [x, y, x + width, y + height] == pytest.approx(row["box"], abs=1)
        assert coco_mask.area(row["mask"]) == row["area"] == pytest.approx(900, rel=0.2)
    assert read_frame("out/videos/clip/annotated.webm", 1).getpixel((55, 40)) != pytest.approx(plain_pixel, abs=30)


def test_interrupted_run_resumes(petdino, detector, monkeypatch):
    encode = detector.encode
    with monkeypatch.context() as patch:
        patch.setattr(detector, "encode", lambda image: encode(image) if detector.encodings < 9 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            petdino(*QUICK_COMMAND)
    assert "5 objects in 22 frames of 1 video; 9 frames already done" in petdino(*QUICK_COMMAND).stdout
    assert detector.encodings == 22
    assert [line["frame"] for line in read_lines()] == list(range(0, FRAME_COUNT, 2))
    modified_at = Path("out/videos/clip/tracks.csv").stat().st_mtime_ns
    assert "22 frames already done" in petdino(*QUICK_COMMAND).stdout
    assert Path("out/videos/clip/tracks.csv").stat().st_mtime_ns == modified_at


def test_outputs_that_no_longer_apply_are_removed(petdino, detector):
    petdino(*QUICK_COMMAND, "--format", "mot", "--line", "80,0,80,104")
    petdino(*QUICK_COMMAND, "--threshold", "blue=1")
    assert {row[1] for row in read_rows("out/videos/clip/mot.txt")} == {"1", "2", "3"}
    assert "detections in 22 frames" in petdino(*QUICK_COMMAND, "--no-track").stdout
    assert [path.name for path in Path("out/videos/clip").glob("[!.]*")] == ["detections.jsonl"]
    assert {row["track_id"] for line in read_lines() for row in line["detections"]} == {None}


def test_files_of_users_and_other_runs_are_kept(petdino, detector):
    Path("out/videos").mkdir(parents=True)
    Path("out/videos/counts.csv").write_text("mine")
    assert "not from a petdino run" in petdino(*QUICK_COMMAND, "--overwrite", status=1).stderr
    Path("out/videos/counts.csv").unlink()
    petdino(*QUICK_COMMAND)
    assert "other prompts" in petdino(*QUICK_COMMAND, "--text", "lime", status=1).stderr
    other_path = write_clip(Path("other/clip.mp4"), render_conveyor(2))
    assert "another video" in petdino("detect", other_path, *QUICK_COMMAND[2:], status=1).stderr
    Path("out/videos/clip/tracks.csv").write_text("edited")
    assert "has been edited" in petdino(*QUICK_COMMAND, status=1).stderr
    assert Path("out/videos/clip/tracks.csv").read_text() == "edited"
    petdino(*QUICK_COMMAND, "--overwrite")
    assert len(read_rows("out/videos/clip/tracks.csv")) == 6


def test_changed_video_is_detected_again(petdino, detector):
    petdino(*QUICK_COMMAND)
    write_clip(Path("clip.mp4"), render_conveyor(4))
    assert "2 objects in 2 frames of 1 video." in petdino(*QUICK_COMMAND).stdout


def test_directory_gives_images_and_videos(petdino, detector):
    write_image(Path("media/a.png"))
    write_clip(Path("media/sub/a.mov"), render_conveyor(3))
    Path("media/empty.mp4").touch()
    command = "detect", "media", "--out", "media/out", "--box", "=jar=10,10,40,50", "--format", "coco", "mot"
    for _ in range(2):  # The second search must skip the annotated video.
        assert "Skipped empty.mp4" in petdino(*command, status=3).stderr
    assert [line["image"] for line in read_lines("media/out/detections.jsonl")] == ["a.png"]
    petdino("detect", "clip.mp4", "--out", "media/out", "--text", "red", "--stride", 50)
    assert [row[:3] for row in read_rows("media/out/videos/counts.csv")[1:]] == [
        ["clip.mp4", "red", "1"],
        ["sub/a.mov", "'=jar", "1"],
    ]
    assert "video" not in petdino("detect", "media", "--out", "-", "--text", "red", "--no-videos").stdout


def test_truncated_video_gives_its_first_frames(petdino, detector):
    content = Path("clip.mp4").read_bytes()
    Path("clip.mp4").write_bytes(content[:-400])
    assert "it is truncated" in petdino(*QUICK_COMMAND, status=3).stderr
    assert 0 < len(read_lines()) < 22
    Path("clip.mp4").write_bytes(content[:100])
    assert "No video could be read" in petdino(*QUICK_COMMAND, status=1).stderr


def test_missing_extra_is_named_and_photos_still_work(petdino, detector, monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    assert '".[video]"' in petdino(*COMMAND, status=1).stderr
    write_image(Path("media/a.png"))
    shutil.copy("clip.mp4", "media")
    result = petdino("detect", "media", "--out", "out", "--text", "red")
    assert '".[video]"' in result.stderr
    assert "2 found in 1 image" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clip.mp4 --text red --line 1,2,3", "needs four numbers"),
        ("clip.mp4 --text red --line 0.5,0,0.5,1", "in pixels"),
        ("clip.mp4 --text red --line 0,0,9,nan", "two distinct points"),
        ("clip.mp4 --text red --format mot --no-track", "needs tracks"),
        ("clip.mp4 --text red --format coco", "applies to images"),
        ("clip.mp4 --text red --format mott", "is unknown"),
        ("clip.mp4 --text red --no-videos", "is a video"),
        ("clip.mp4 --text red --example-frame 3", "needs a --box"),
        ("clip.mp4 --text red --out clip.mp4", "is a file"),
        (". --text red --out .", "never written to"),
        ("clip.mp4 --box a=1,2,30,40 --example-frame 44", "its last is frame 43"),
        ("clip.mp4 --box a=1,2,30,40 --example-frame 4.5s", "at 4.30 s"),
        ("clip.mp4 --box a=1,2,30,40 --example-frame 1.5", "as in 4.5s"),
        ("clip.mp4 --box a=200,2,230,40", "160x104 when upright"),
        ("a.png --text red --line 0,0,9,9", "applies to videos"),
        ("a.png --box a=1,2,30,40 --example-frame 3", "needs a video"),
    ],
)
def test_usage_error_is_one_line(petdino, detector, arguments, message):
    write_image(Path("a.png"))
    out = [] if "--out" in arguments else ["--out", "out"]
    (line,) = petdino("detect", *arguments.split(), *out, status=2).stderr.splitlines()
    assert message in line
    assert not Path("out").exists()
