"""The runs of one `petdino detect` command, over its images and over its videos."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from petdino_cli.console import stderr, stdout
from petdino_cli.detect_summary import print_image_summary, print_video_summary
from petdino_core import labelling
from petdino_core.errors import PetDinoError


@dataclass
class DetectPlan:
    """The inputs and runs of a command, validated before the model loads."""

    inputs: labelling.Inputs
    example: Path | Image.Image | None = None
    image_run: labelling.DetectionRun | None = None
    video_run: Any = None

    def report_results(self, out: str, summary: labelling.Summary | None, video_summaries: list[Any]) -> int:
        """Print what was written and found, and return the exit status. It is an error if nothing could be read."""
        console = stderr if out == "-" else stdout
        has_images = summary is not None and summary.image_count > 0
        has_videos = any(video.frame_count for video in video_summaries)
        if self.image_run:
            stderr.print(f"Wrote {', '.join(self.image_run.outputs)} in {out}", soft_wrap=True)
        if not (has_images or has_videos):
            raise PetDinoError("No image could be read." if summary else "No video could be read.")
        if summary and has_images:
            print_image_summary(summary, console)
        if has_videos:
            if out != "-":
                stderr.print(f"Wrote {self.video_run.describe_outputs()}", soft_wrap=True)
            print_video_summary(video_summaries, console)
        has_unmatched_labels = self.image_run and self.image_run.unmatched_labels
        has_unread_input = (summary and summary.skipped) or any(video.problem for video in video_summaries)
        return 3 if has_unread_input or has_unmatched_labels else 0
