"""Count the coins in a photo from one example box."""

from pathlib import Path

import petdino_core

image_path = Path(__file__).parent / "images" / "coins.png"
detector = petdino_core.load("lite")
detections = detector.detect(image_path, {"coin": [[181, 101, 229, 147]]})
print(detections.counts())
print(detections[detections.scores > 0.5].boxes.round())
