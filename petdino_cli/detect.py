"""`petdino detect`: from images, videos and prompts to detections, annotated images, exports and a report."""

import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import petdino_core
from petdino_cli import detect_videos, options
from petdino_cli.detect_arguments import parse_boxes, parse_corners, parse_threshold, read_class_names, resolve_example
from petdino_cli.detect_videos import VIDEO_FORMATS, find_inputs, load_video_plugin
from petdino_cli.prompts import choose_model, expand_thresholds
from petdino_cli.ranks import join_ranks
from petdino_core import distributed, labelling
from petdino_core.errors import UsageError
lazy from petdino_cli.detect_plan import DetectPlan
lazy from petdino_core.data import is_image_name, is_video_name

logger = logging.getLogger(__name__)
app = typer.Typer(add_completion=False)


class Format(StrEnum):
    COCO = "coco"
    YOLO = "yolo"
    VOC = "voc"
    LABELME = "labelme"
    LABEL_STUDIO = "label-studio"


_ALL_FORMATS = (*Format, *VIDEO_FORMATS)


class ListOptions(TyperCommand):
    """After the paths, `--text cat dog` means `--text cat --text dog`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        option = None
        for argument in args:
            if argument.startswith("-"):
                option = argument.partition("=")[0]
            elif option and expanded[-1] != option:
                if _continues_list(option, argument, follows_paths=not args[0].startswith("-")):
                    expanded.append(option)
                else:
                    option = None
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


def _continues_list(option: str, argument: str, follows_paths: bool) -> bool:
    """Whether `argument` is a further value of `option`, and not an input."""
    if option == "--format" and argument in _ALL_FORMATS:
        return True
    if option not in ("--text", "--box", "--not", "--line", "--format", "--threshold") or not follows_paths:
        return False
    if option == "--text" and Path(argument).is_dir():
        raise UsageError(f"{argument!r} may be a path or a name; put it first, or after its own --text.")
    has_input_suffix = is_image_name(argument) or is_video_name(argument)
    return not (Path(argument).is_dir() or (Path(argument).exists() and has_input_suffix))


def _make_option(name: str, metavar: str, help_text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, rich_help_panel="Prompts")


@app.command(cls=ListOptions)
def detect(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Images, videos, and directories to search recursively.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The output directory, or - for standard output.")],
    text: Annotated[list[str] | None, _make_option("--text", "NAME ...", "Classes, by name.")] = None,
    classes: Annotated[
        list[Path] | None, _make_option("--classes", "FILE", "A text file with a name on each line.")
    ] = None,
    bank_path: Annotated[
        Path | None, _make_option("--bank", "FILE", "A bank. Its model is the default --model.")
    ] = None,
    box_arguments: Annotated[
        list[str] | None, _make_option("--box", "NAME=x1,y1,x2,y2 ...", "Example boxes, in pixels.")
    ] = None,
    negative_arguments: Annotated[
        list[str] | None, _make_option("--not", "x1,y1,x2,y2 ...", "Negative example boxes.")
    ] = None,
    example: Annotated[
        Path | None, _make_option("--example", "IMAGE", "The image or video with those boxes. Default: the only input.")
    ] = None,
    threshold_arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--threshold",
            metavar="[NAME=]T ...",
            help="The lowest score kept, for all classes or one. Default: the bank's, else the model's.",
        ),
    ] = None,
    tile: Annotated[
        int | None,
        typer.Option(min=0, metavar="PIXELS", help="A tile's side, or 0 for none. Default: from the examples' size."),
    ] = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", metavar="F ...", help=f"Exports to add: {', '.join(_ALL_FORMATS)}.")
    ] = None,
    keep_labels: Annotated[
        list[str] | None,
        typer.Option(metavar="DATASET", help="Add its labels to the run, where they replace detections. Repeatable."),
    ] = None,
    masks: Annotated[bool, typer.Option("--masks", help="Add a mask to each box, in pictures and exports.")] = False,
    mask_model: options.MaskModel = None,
    no_pictures: Annotated[bool, typer.Option("--no-pictures", help="Draw no annotated images or videos.")] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace edited exports and earlier results, but never reviewed labels."),
    ] = False,
    stride: detect_videos.Stride = 1,
    example_frame: detect_videos.ExampleFrame = None,
    line_arguments: detect_videos.Lines = None,
    no_track: detect_videos.NoTrack = False,
    no_videos: detect_videos.NoVideos = False,
    model: options.Model = "",
    device: options.Device = None,
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
) -> None:
    """Find objects in images and videos, by name, by example box or with a bank. The same command resumes a run."""
    with join_ranks(device, logging.WARNING) as (rank_device, progress):
        names = [name.strip() for name in text or []]
        names += [name for path in classes or [] for name in read_class_names(path)]
        thresholds = dict(map(parse_threshold, threshold_arguments or []))
        boxes = parse_boxes(box_arguments or [])
        negatives = [parse_corners(argument, argument) for argument in negative_arguments or []]
        lines = [parse_corners(argument, argument, "--line") for argument in line_arguments or []]
        image_formats = [name for name in formats or [] if name not in VIDEO_FORMATS]
        video_formats = [name for name in formats or [] if name in VIDEO_FORMATS]
        if unknown_formats := set(image_formats).difference(Format):
            raise UsageError(f"--format {min(unknown_formats)} is unknown; choose from {', '.join(_ALL_FORMATS)}.")
        if not (names or boxes or bank_path):
            raise UsageError("No prompt; give --text, --classes, --bank or --box.")
        if example and not (boxes or negatives):
            raise UsageError(f"--example {example} needs a --box around an object in it.")
        if example_frame and not (boxes or negatives):
            raise UsageError(f"--example-frame {example_frame} needs a --box around an object in it.")
        if out == "-" and lines:
            raise UsageError("--line needs an output directory, not --out -; give --out DIR.")
        if out == "-" and keep_labels:
            raise UsageError("--keep-labels needs an output directory, not --out -; give --out DIR.")
        if out == "-" and formats:
            raise UsageError("--format needs an output directory, not --out -; give --out DIR.")
        if out == "-" and masks:
            raise UsageError("--masks needs an output directory, not --out -; give --out DIR.")
        if mask_model and not masks:
            raise UsageError(f"--mask-model {mask_model} needs --masks.")

        def plan_run() -> DetectPlan:
            inputs = find_inputs(paths, not no_videos, needs_videos=bool(lines or video_formats))
            if not inputs.video_names and (lines or video_formats):
                option = "--line" if lines else f"--format {video_formats[0]}"
                raise UsageError(f"{option} applies to videos, and there is none among the inputs.")
            if not inputs.names and (keep_labels or image_formats):
                option = "--keep-labels" if keep_labels else f"--format {image_formats[0]}"
                raise UsageError(f"{option} applies to images; videos have --format {' and '.join(VIDEO_FORMATS)}.")
            plan = DetectPlan(inputs)
            if boxes or negatives:
                plan.example = resolve_example(example, example_frame, inputs, boxes, negatives)
            if inputs.names and out != "-":
                plan.image_run = labelling.DetectionRun(
                    inputs,
                    Path(out).expanduser(),
                    formats=image_formats,
                    keep_labels=keep_labels or (),
                    draw_images=not no_pictures,
                    overwrite=overwrite,
                    restart=overwrite,
                )
            if inputs.video_names:
                plugin = load_video_plugin()
                settings = plugin.VideoSettings(
                    stride=stride,
                    track=not no_track,
                    lines=[plugin.Line(*points) for points in lines],
                    formats=video_formats,
                    draw=not no_pictures,
                )
                if out == "-":
                    plan.video_run = plugin.VideoStream(inputs, settings)
                else:
                    plan.video_run = plugin.VideoRun(inputs, Path(out).expanduser(), settings, overwrite)
            return plan

        plan = distributed.run_on_main_process(plan_run)
        with distributed.share_errors():
            segmenter = labelling.load_segmenter(mask_model, rank_device, precision) if masks else None
            bank = petdino_core.Bank.load(bank_path) if bank_path else None
            model = choose_model(model, bank)
            detector = petdino_core.load(model, rank_device, precision, batch_size=batch_size, workers=workers)
            prompts = detector.prepare(names, bank, boxes, plan.example, negatives, tile)
        if bank and bank.missing:
            logger.info("The bank has no example of, and cannot find: %s.", ", ".join(bank.missing))
        thresholds = expand_thresholds(thresholds, prompts.class_names)
        summary = None
        if plan.image_run:
            summary = plan.image_run.detect(prompts, thresholds, progress, share_ranks=True, segmenter=segmenter)
        elif plan.inputs.names:
            summary = labelling.detect_to_stream(plan.inputs, prompts, thresholds, sys.stdout, progress, True)
        video_summaries = []
        if plan.video_run and out == "-":
            video_summaries = distributed.run_on_main_process(
                lambda: plan.video_run.detect(prompts, thresholds, progress)
            )
        elif plan.video_run:
            video_summaries = plan.video_run.detect(
                prompts, thresholds, progress, share_ranks=True, segmenter=segmenter
            )
    raise typer.Exit(plan.report_results(out, summary, video_summaries))
