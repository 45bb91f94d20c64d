"""The camera's motion between consecutive frames: a translation, a rotation and a scale."""

import logging
from dataclasses import dataclass

import numpy as np
from trackers import CMC, CMCConfig

from petdino_video.decoding import Frame

_FLOW_SIDE = 400
"""Optical flow runs on frames of this longer side, where it follows a shift of up to about a sixth of the frame."""
_MAX_SCALE_CHANGE = 2

logging.getLogger("trackers.cmc").setLevel(logging.ERROR)  # It warns of every frame that has no texture.


@dataclass(frozen=True, eq=False)
class Motion:
    matrix: np.ndarray
    """[2, 3] maps a point of the scene from pixels of the previous frame to pixels of this one."""

    @property
    def scale(self) -> float:
        return float(np.hypot(*self.matrix[0, :2]))

    def warp_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Move and scale boxes [..., 4]. Only their centres rotate, so that repeated calls do not inflate them."""
        centres = (boxes[..., :2] + boxes[..., 2:]) / 2 @ self.matrix[:, :2].T + self.matrix[:, 2]
        half_sizes = (boxes[..., 2:] - boxes[..., :2]) / 2 * self.scale
        return np.concatenate([centres - half_sizes, centres + half_sizes], -1)


NO_MOTION = Motion(np.eye(2, 3))


class MotionEstimator:
    def __init__(self) -> None:
        self._flow = CMC(CMCConfig(downscale=1, sof_max_corners=400, sof_min_distance=6))

    def estimate_motion(self, frame: Frame) -> Motion:
        """Return the motion since the frame of the previous call."""
        image = frame.to_image(_FLOW_SIDE)
        matrix = self._flow.estimate(np.asarray(image)).astype(float)
        matrix[:, 2] += 0.5 - matrix[:, :2].sum(1) / 2  # OpenCV's origin is the centre of the first pixel.
        matrix[:, 2] *= np.divide(frame.geometry.size, image.size)
        motion = Motion(matrix)
        return motion if 1 / _MAX_SCALE_CHANGE < motion.scale < _MAX_SCALE_CHANGE else NO_MOTION
