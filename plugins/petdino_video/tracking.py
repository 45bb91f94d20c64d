"""Associates detections across frames with the BoT-SORT tracker of the `trackers` library."""

import numpy as np
import supervision
from trackers import CMC, BaseIoU, BoTSORTTracker

from petdino_core import Detections
from petdino_video.camera import NO_MOTION, Motion
from petdino_video.scene import Scene, compute_overlaps
from petdino_video.settings import TrackerSettings

NO_OBJECT = -1
_MIN_TIMEOUT_FRAMES = 3.5
"""However far apart the frames are, a track survives two missed detections."""
_MAX_ODDS_RATIO = 1e6


def compute_min_score(thresholds: np.ndarray, settings: TrackerSettings) -> float:
    """Return the lowest score that can continue a track of any class."""
    odds = thresholds.min() * settings.min_odds_ratio
    return float(odds / (odds + 1 - thresholds.min()))


class _VisibleIoU(BaseIoU):
    """IoU within `bounds`, so that the growing box of an object that enters the view still matches."""

    bounds = np.zeros(4)

    def _compute(self, boxes_1: np.ndarray, boxes_2: np.ndarray) -> np.ndarray:
        return compute_overlaps(self.clip_boxes(boxes_1)[:, None], self.clip_boxes(boxes_2))

    def clip_boxes(self, boxes: np.ndarray) -> np.ndarray:
        return boxes.astype(float).clip(np.tile(self.bounds[:2], 2), np.tile(self.bounds[2:], 2))


class Tracker:
    """Assigns the candidates of consecutive frames to objects.

    The library assumes that 0.5 is a middling confidence. It therefore receives r / (1 + r), where r is the ratio of a
    score's odds to those of its class's threshold.
    """

    def __init__(
        self, size: tuple[int, int], frame_rate: float, thresholds: np.ndarray, settings: TrackerSettings
    ) -> None:
        """`frame_rate` is that of the frames given to `update`, and `thresholds` [C] has each class's."""
        self.scene = Scene(size, settings)
        self._settings = settings
        self._thresholds = thresholds
        self._bounds = np.array([0, 0, *size], float)
        self._iou = _VisibleIoU()
        self._time = -1 / frame_rate
        self._previous_boxes = np.zeros((0, 4))
        self._tracker = BoTSORTTracker(
            frame_rate=frame_rate,
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
            minimum_consecutive_frames=1,
            minimum_iou_threshold_first_assoc=settings.min_weighted_iou,
            minimum_iou_threshold_second_assoc=settings.min_weak_iou,
            enable_cmc=False,  # `_apply_motion` does it, since the scene needs the motion too.
            instant_first_frame_activation=False,
            iou=self._iou,
        )

    def update(self, candidates: Detections, time: float, motion: Motion) -> np.ndarray:
        """Return [N] each candidate's object id, or `NO_OBJECT`. `motion` is the camera's since the previous call."""
        odds_ratios = self._compute_odds_ratios(candidates)
        boxes = candidates.boxes.astype(float)
        elapsed_seconds = time - self._time
        self._time = time
        motion = self._validate_motion(motion, boxes[odds_ratios >= 1])
        self.scene.start_frame(time, elapsed_seconds, motion)
        self._apply_motion(motion)
        timeout_seconds = max(self._settings.moving_timeout_seconds, _MIN_TIMEOUT_FRAMES * elapsed_seconds)
        self._tracker.maximum_time_without_update = timeout_seconds

        (rows,) = np.nonzero(odds_ratios >= self._settings.min_odds_ratio)
        confidences = odds_ratios[rows] / (1 + odds_ratios[rows])
        detections = supervision.Detections(boxes[rows], confidence=confidences, data={"row": rows})
        tracked = self._tracker.update(detections, timestamp=time)
        ids = np.full(len(candidates), NO_OBJECT)
        if len(tracked):
            ids[np.asarray(tracked.data["row"])] = tracked.tracker_id
        is_new = (ids == NO_OBJECT) & (odds_ratios >= 1)
        if is_new.any():
            ids[is_new] = self._identify_new_tracks(boxes[is_new], set(ids.tolist()))

        has_id = ids != NO_OBJECT
        self.scene.record_detections(ids[has_id], boxes[has_id], candidates.labels[has_id], odds_ratios[has_id])
        self.scene.record_misses({track.tracker_id for track in self._tracker.tracks})
        return ids

    def _compute_odds_ratios(self, candidates: Detections) -> np.ndarray:
        scores = candidates.scores.astype(float)
        thresholds = self._thresholds[candidates.labels]
        ratios = scores * (1 - thresholds) / np.maximum(thresholds * (1 - scores), 1e-12)
        return np.where(scores >= thresholds, ratios.clip(1, _MAX_ODDS_RATIO), ratios.clip(0, 1 - 1e-9))

    def _validate_motion(self, motion: Motion, boxes: np.ndarray) -> Motion:
        """Reject a motion that the detections contradict, as when optical flow follows a large passing object."""
        previous_boxes = self._previous_boxes
        self._previous_boxes = boxes

        def compute_agreement(option: Motion) -> float:
            return compute_overlaps(option.warp_boxes(previous_boxes)[:, None], boxes).max(1, initial=0).sum()

        return NO_MOTION if compute_agreement(NO_MOTION) > 1.2 * compute_agreement(motion) + 0.5 else motion

    def _apply_motion(self, motion: Motion) -> None:
        """Move every track with the scene. Tracks that leave the view end, while their objects remain."""
        tracks = self._tracker.tracks
        CMC.apply_batch(motion.matrix, tracks)
        for track in tracks:
            track.state_estimator.kf.state[2:4] *= motion.scale  # The library moves only the centre.
        self._iou.bounds = self._bounds
        self._iou.bounds = self._iou.clip_boxes(motion.warp_boxes(self._bounds))
        boxes = np.reshape([self.scene.objects[track.tracker_id].extents[0] for track in tracks], (-1, 4))
        is_in_view = compute_overlaps(boxes, self._bounds) > 0
        self._tracker.tracks = [track for track, is_kept in zip(tracks, is_in_view, strict=True) if is_kept]

    def _identify_new_tracks(self, boxes: np.ndarray, visible_ids: set[int]) -> list[int]:
        """Give the scene's ids to the tracks that the library has just started from `boxes`, in the same order."""
        ids = self.scene.identify_boxes(boxes, visible_ids)
        tracks = [track for track in self._tracker.tracks if track.tracker_id not in ids]
        for track, object_id in zip([track for track in tracks if track.tracker_id == NO_OBJECT], ids, strict=True):
            track.tracker_id = object_id
        self._tracker.tracks = tracks
        return ids
