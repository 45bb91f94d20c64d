import numpy as np
import pytest
from PIL import Image
from skimage import data
from video_clips import make_windows, project_boxes, render_windows, write_clip

from petdino_core import Detections
from petdino_video import Line, Video
from petdino_video.camera import NO_MOTION, Motion, MotionEstimator
from petdino_video.settings import TrackerSettings
from petdino_video.tracking import Tracker

SIZE = 320, 240


def track_frames(frames, threshold=0.5, frame_rate=10, motions=None):
    """Each frame is a list of (box, score, label). Return the counted objects' ids in each, and their labels."""
    tracker = Tracker(SIZE, frame_rate, np.full(2, threshold), TrackerSettings())
    ids = []
    for index, rows in enumerate(frames):
        boxes, scores, labels = ([row[column] for row in rows] for column in range(3))
        detections = Detections(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int), ("a", "b"))
        ids.append(tracker.update(detections, index / frame_rate, motions[index] if motions else NO_MOTION))
    labels = tracker.scene.finish_counting()
    return [[object_id for object_id in frame_ids if object_id in labels] for frame_ids in ids], list(labels.values())


@pytest.mark.parametrize("seed", range(3))
def test_objects_that_leave_the_view_and_return_are_counted_once(tmp_path, seed):
    photo = Image.fromarray(data.astronaut()[:384])
    generator = np.random.default_rng(seed)
    corners = np.array([(x, y) for x in range(0, 480, 64) for y in range(0, 350, 64)]) + generator.uniform(
        0, 20, (48, 2)
    )
    boxes = np.hstack([corners, corners + generator.uniform(20, 40, (48, 2))])
    windows = make_windows(photo.size, 45, 0.5, 0.8, seed)
    video = Video(write_clip(tmp_path / "a.mp4", render_windows(photo, windows, SIZE)))
    motions = list(map(MotionEstimator().estimate_motion, video.iterate_frames()))
    truth = [project_boxes(boxes, window, SIZE) for window in windows]

    ids, labels = track_frames([[(box, 1, 0) for box in visible] for _, visible in truth], motions=motions)
    pairs = set(zip(np.concatenate([indices for indices, _ in truth]), np.concatenate(ids), strict=True))
    assert len(labels) == len(pairs) == len({index for index, _ in pairs})


@pytest.mark.parametrize("threshold", [0.03, 0.6])
@pytest.mark.parametrize("frame_rate", [0.2, 30])
def test_track_survives_weak_and_missing_detections(threshold, frame_rate):
    factors = [1.6, 1.6, 1.6, 0.8, 1.6, None, None, 1.6, 1.6, 1.6, 1.6]
    frames = [
        [((4 * index, 50, 4 * index + 40, 90), factor * threshold, int(index == 0))] if factor else []
        for index, factor in enumerate(factors)
    ]
    ids, labels = track_frames(frames, threshold, frame_rate)
    assert ids == [[0] if factor else [] for factor in factors]
    assert labels == [0]


def test_brief_false_positive_is_not_counted_but_fading_object_is():
    box = 100, 100, 140, 140
    assert track_frames([[], [(box, 0.9, 0)], [], []])[1] == []
    assert track_frames([[], [], [], [(box, 0.9, 0)]])[1] == []
    assert track_frames([[(box, 0.55, 0)]] * 3 + [[(box, 0.4, 0)]] * 9)[1] == []
    assert track_frames([[(box, 0.9, 0)]] * 10 + [[(box, 0.3, 0)]] * 90)[1] == [0]


def test_stationary_object_is_recognised_until_its_timeout():
    visible = [[((100, 100, 140, 140), 0.9, 0)]] * 10
    assert track_frames([*visible, *[[]] * 30, *visible])[1] == [0]
    assert track_frames([*visible, *[[]] * 60, *visible])[1] == [0, 0]


def test_motion_that_detections_contradict_is_ignored():
    motion = Motion(np.array([[1.0, 0, 60], [0, 1, 0]]))
    assert track_frames([[((100, 100, 140, 140), 0.9, 0)]] * 5, motions=[motion] * 5)[0] == [[0]] * 5


@pytest.mark.parametrize(
    ("line", "centres", "expected"),
    [
        ((50, 0, 50, 100), [(30, 50), (51, 50), (49, 50), (52, 50), (70, 50), (30, 50)], [(3, "right"), (5, "left")]),
        ((50, 100, 50, 0), [(30, 50), (70, 50)], [(1, "right")]),
        ((0, 50, 100, 60), [(30, 20), (30, 80), (30, 20)], [(1, "down"), (2, "up")]),
        ((100, 60, 0, 50), [(30, 20), (30, 80)], [(1, "down")]),
        ((50, 0, 50, 100), [(49, 50), (51, 50), (49, 50), (51, 50)], []),
        ((50, 0, 50, 100), [(30, 120), (70, 120)], []),
    ],
)
def test_crossings_ignore_jitter_and_the_extended_line(line, centres, expected):
    assert list(Line(*line).find_crossings([(x - 10, y - 10, x + 10, y + 10) for x, y in centres])) == expected
