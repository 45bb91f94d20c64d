"""The boxes of one video, in a temporary SQLite file that is read by frame or by track."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from petdino_core import Detections
from petdino_video.crossings import Line

_SCHEMA = """
CREATE TABLE frames (frame INTEGER PRIMARY KEY, time REAL);
CREATE TABLE boxes (frame INTEGER, object INTEGER, is_confident INTEGER, label INTEGER, score, x1, y1, x2, y2);
CREATE TABLE tracks (object INTEGER PRIMARY KEY, track_id INTEGER UNIQUE, label INTEGER);
CREATE INDEX boxes_by_frame ON boxes (frame);
CREATE INDEX boxes_by_object ON boxes (object, frame);
CREATE VIEW results AS
    SELECT frame, track_id, coalesce(tracks.label, boxes.label) AS label, score, x1, y1, x2, y2
    FROM boxes LEFT JOIN tracks USING (object) WHERE is_confident OR track_id;
"""


@dataclass(frozen=True, eq=False)
class FrameResult:
    index: int
    time: float
    detections: Detections
    track_ids: Sequence[int | None]


@dataclass(frozen=True, eq=False)
class Track:
    id: int
    label: int
    frame_indices: np.ndarray
    times: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray


@dataclass(frozen=True, order=True)
class Crossing:
    frame_index: int
    time: float
    line_number: int
    """From 1."""
    track_id: int
    label: int
    direction: str


class VideoResults:
    """A box of a track has that track's label. A box in no track is kept only if it reaches its threshold."""

    def __init__(self, class_names: tuple[str, ...], thresholds: np.ndarray) -> None:
        self.class_names = class_names
        self.thresholds = thresholds
        self.frame_count = 0
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.executescript(_SCHEMA)

    def add_frame(self, index: int, time: float, candidates: Detections, object_ids: np.ndarray) -> None:
        """`object_ids` [N] is negative for a candidate that belongs to no object."""
        is_confident = candidates.scores >= self.thresholds[candidates.labels]
        table = np.column_stack([object_ids, is_confident, candidates.labels, candidates.scores, candidates.boxes])
        rows = [(index, *row) for row in table[is_confident | (object_ids >= 0)].tolist()]
        self._connection.execute("INSERT INTO frames VALUES (?, ?)", (index, time))
        self._connection.executemany("INSERT INTO boxes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self.frame_count += 1

    def add_tracks(self, labels_by_object: Mapping[int, int]) -> None:
        """Number the counted objects from 1, in the order of their ids."""
        rows = enumerate(sorted(labels_by_object.items()), 1)
        statement = "INSERT INTO tracks VALUES (?, ?, ?)"
        self._connection.executemany(statement, ((object_id, number, label) for number, (object_id, label) in rows))

    def iterate_frames(self) -> Iterator[FrameResult]:
        query = "SELECT track_id, label, score, x1, y1, x2, y2 FROM results WHERE frame = ? ORDER BY score DESC"
        for index, time in self._connection.execute("SELECT frame, time FROM frames ORDER BY frame"):
            rows = self._connection.execute(query, (index,)).fetchall()
            values = np.reshape([row[1:] for row in rows], (-1, 6))
            detections = Detections(values[:, 2:], values[:, 1], values[:, 0].astype(int), self.class_names)
            yield FrameResult(index, time, detections, [row[0] for row in rows])

    def iterate_tracks(self) -> Iterator[Track]:
        rows = self._connection.execute(
            "SELECT track_id, tracks.label, frame, time, score, x1, y1, x2, y2 "
            "FROM tracks JOIN boxes USING (object) JOIN frames USING (frame) ORDER BY track_id, frame"
        )
        for (track_id, label), track_rows in groupby(rows, itemgetter(0, 1)):
            values = np.fromiter((row[2:] for row in track_rows), (float, 7))
            yield Track(track_id, label, values[:, 0].astype(int), values[:, 1], values[:, 2], values[:, 3:])

    def find_crossings(self, lines: Sequence[Line]) -> list[Crossing]:
        return sorted(
            Crossing(int(track.frame_indices[row]), float(track.times[row]), number, track.id, track.label, direction)
            for track in (self.iterate_tracks() if lines else ())
            for number, line in enumerate(lines, 1)
            for row, direction in line.find_crossings(track.boxes.tolist())
        )

    def count_detections(self) -> dict[str, int]:
        return self._count_by_class("results")

    def count_tracks(self) -> dict[str, int]:
        return self._count_by_class("tracks")

    def compute_untracked_fraction(self) -> float:
        return self._connection.execute("SELECT avg(track_id IS NULL) FROM results").fetchone()[0] or 0.0

    def close(self) -> None:
        self._connection.close()

    def _count_by_class(self, table_name: str) -> dict[str, int]:
        counts = Counter(dict(self._connection.execute(f"SELECT label, count(*) FROM {table_name} GROUP BY label")))
        return {name: counts[label] for label, name in enumerate(self.class_names)}
