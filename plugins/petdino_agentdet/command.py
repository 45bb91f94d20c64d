"""`petdino agentdet`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from petdino_agentdet import require_extra
from petdino_cli import options
from petdino_cli.console import show_progress, show_training_progress, stderr, stdout
from petdino_cli.tables import print_table
from petdino_core.errors import UsageError
from petdino_masks import DEFAULT_MODEL as DEFAULT_SAM
lazy from petdino_agentdet.agents import FrozenEncoders
lazy from petdino_agentdet.curator import Curator, Gate, read_attributes
lazy from petdino_agentdet.detector import AgentDet
lazy from petdino_agentdet.few_shot import FewShotSplit
lazy from petdino_agentdet.knowledge_base import Header, KnowledgeBase
lazy from petdino_agentdet.model_directory import ModelDirectory
lazy from petdino_agentdet.pretrained import resolve_source
lazy from petdino_agentdet.training import JudgeTrainer
lazy from petdino_core.data import open_dataset
lazy from petdino_core.distributed import select_rank_device
lazy from petdino_core.evaluation import make_plan, run_plan
lazy from petdino_core.labelling import find_images
lazy from petdino_core.runtime import Runtime

app = typer.Typer(
    add_completion=False, no_args_is_help=True, help="AgentDet: few-shot detection by four agents and a language model."
)

DatasetArgument = Annotated[str, typer.Argument(metavar="DATASET", help="A labelled dataset.")]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A directory from `agentdet train`.")]
OutputFile = Annotated[Path, typer.Option("--out", metavar="FILE", help="The new knowledge base, a .safetensors file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
TrainingSplit = Annotated[str | None, typer.Option("--split", metavar="S", help="Default: the training split.")]


@app.command("build-kb")
def build_knowledge_base(
    dataset_source: DatasetArgument,
    output_path: OutputFile,
    attributes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Lines like 'horse: a long mane, hooves', for CLIP to match.")
    ] = None,
    novel: Annotated[
        str, typer.Option(metavar="SPLIT", help="The few-shot classes: voc1, voc2, voc3, coco, or NAME,NAME.")
    ] = "",
    shots: Annotated[int | None, typer.Option(min=0, metavar="K", help="Boxes of each novel class.")] = None,
    capacity: Annotated[int, typer.Option(min=1, metavar="N", help="The maximum entries of each class.")] = 50,
    dino: Annotated[str, typer.Option(metavar="M", help="A Hub id or a directory.")] = "facebook/dinov2-base",
    clip: Annotated[str, typer.Option(metavar="M", help="Used with --attributes.")] = "openai/clip-vit-base-patch32",
    regions: Annotated[
        Literal["slic", "sam"], typer.Option(help="How to segment boxes and, later, every image.")
    ] = "slic",
    sam: Annotated[str | None, typer.Option(metavar="M", help=f"For --regions sam. Default: {DEFAULT_SAM}.")] = None,
    side: Annotated[int, typer.Option(min=32, metavar="PIXELS", help="The side of DINOv2's square input.")] = 224,
    split: TrainingSplit = None,
    overwrite: Overwrite = False,
    seed: options.Seed = 0,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Build a knowledge base from labelled boxes."""
    require_extra()
    _check_output_file(output_path, overwrite)
    if bool(novel) != (shots is not None):
        raise UsageError("Give --novel and --shots together.")
    if sam and regions != "sam":
        raise UsageError(f"--sam {sam} needs --regions sam.")
    dataset = open_dataset(dataset_source, split, progress=show_progress)
    header = Header(
        class_names=dataset.class_names,
        phrases=read_attributes(attributes, dataset.class_names) if attributes else (),
        dino=resolve_source(dino),
        clip=resolve_source(clip) if attributes else None,
        side=side,
        capacity=capacity,
        few_shot=FewShotSplit.from_name(novel, shots or 0, seed),
        sam=resolve_source(sam or DEFAULT_SAM) if regions == "sam" else None,
    )
    curator = Curator.from_dataset(dataset, header, Runtime.choose(device, precision), progress=show_progress)
    _save_knowledge_base(curator, output_path)


@app.command("update-kb")
def update_knowledge_base(
    input_path: Annotated[Path, typer.Argument(metavar="KB", help="A knowledge base. It is only read.")],
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Unlabelled images, and directories of them.")],
    output_path: OutputFile,
    entry_match: Annotated[float, typer.Option(min=-1, max=1, help="Minimum similarity to an entry.")] = 0.8,
    class_match: Annotated[float, typer.Option(min=-1, max=1, help="Minimum similarity to the class mean.")] = 0.7,
    overwrite: Overwrite = False,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Copy a knowledge base, adding the regions of unlabelled images that pass the gate."""
    require_extra()
    if output_path.exists() and output_path.samefile(input_path):
        raise UsageError(f"--out {output_path} is the input, which is never changed in place; give another path.")
    _check_output_file(output_path, overwrite)
    inputs = find_images(paths)
    knowledge_base = KnowledgeBase.load(input_path)
    encoders = FrozenEncoders.load(knowledge_base.header, Runtime.choose(device, precision))
    curator = Curator(knowledge_base, encoders, Gate(entry_match, class_match))
    accepted_count = curator.add_images([inputs.root / name for name in inputs.names], show_progress)
    stdout.print(f"Regions that passed the gate: {accepted_count:,}.")
    _save_knowledge_base(curator, output_path)


@app.command("train")
def train_judge(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="paper, small or a TOML file.")],
    dataset_source: Annotated[str, typer.Option("--data", metavar="DATASET", help="A labelled dataset.")],
    knowledge_base_path: Annotated[
        Path, typer.Option("--kb", metavar="FILE", help="From build-kb. Its novel classes and shots apply here too.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The run directory, which --model takes afterwards.")
    ],
    split: TrainingSplit = None,
    overrides: Overrides = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Train the Judge. The same command resumes an interrupted run."""
    require_extra()
    dataset = open_dataset(dataset_source, split, progress=show_progress)
    runtime = Runtime.choose(select_rank_device(device), precision)
    knowledge_base = KnowledgeBase.load(knowledge_base_path)
    trainer = JudgeTrainer(recipe, dataset, knowledge_base, output_directory, overrides or (), runtime)
    result = trainer.run(show_training_progress)
    is_main_process = trainer.accelerator.is_main_process
    trainer.accelerator.state.destroy_process_group()
    if not is_main_process:
        return
    if not result.finished:
        stderr.print("Stopped at a checkpoint. The same command resumes.")
        raise typer.Exit(1)
    stderr.print(f"Trained. Use it with --model {output_directory}", soft_wrap=True)
    if result.skipped:
        raise typer.Exit(3)


@app.command("variant")
def create_variant(
    model_path: ModelArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="A new directory, which --model takes afterwards.")
    ],
    knowledge_base_path: Annotated[
        Path | None, typer.Option("--kb", metavar="FILE", help="Another knowledge base.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Copy a trained model, with another knowledge base or other settings, such as order=chain."""
    require_extra()
    if output_directory.exists() and any(output_directory.iterdir()):
        raise UsageError(f"--out {output_directory} is not empty; give a new directory.")
    model = ModelDirectory.load(model_path).override_settings(overrides or ())
    if knowledge_base_path:
        model = model.replace_knowledge_base(KnowledgeBase.load(knowledge_base_path))
    model.save(output_directory)
    stderr.print(f"Use it with --model {output_directory}", soft_wrap=True)


@app.command("eval")
def evaluate_model(
    model_path: ModelArgument,
    dataset_source: DatasetArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="For the output files of `petdino eval`. A rerun resumes.")
    ],
    split: Annotated[str | None, typer.Option(metavar="S", help="Default: the validation split.")] = None,
    device: options.Device = None,
    precision: options.Precision = "fp32",
) -> None:
    """Run `petdino eval --protocol text`, and report base and novel classes separately."""
    require_extra()
    evaluation_plan = make_plan(dataset_source, "text", split=split, progress=show_progress)
    model = ModelDirectory.load(model_path)
    if evaluation_plan.suite:
        raise UsageError(f"{dataset_source} is a suite; give one of its datasets, or use `petdino eval`.")
    detector = AgentDet(model, Runtime.choose(device, precision))
    detector.name = str(model_path)
    metrics = run_plan(evaluation_plan, detector, output_directory, show_progress).metrics
    groups = model.knowledge_base.header.few_shot.summarize_metrics(metrics["per_class"])
    print_table(["Classes", "AP", "AP50"], [[name, f"{ap:.1f}", f"{ap50:.1f}"] for name, (ap, ap50) in groups.items()])
    stderr.print(f"Report: {output_directory / 'evaluation.html'}", soft_wrap=True)
    if metrics["images_missing"] or metrics["images_unreadable"]:
        raise typer.Exit(3)


def _check_output_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise UsageError(f"--out {path} is a directory; give a file name.")
    if path.exists() and not overwrite:
        raise UsageError(f"--out {path} exists; give another path, or --overwrite.")


def _save_knowledge_base(curator: Curator, path: Path) -> None:
    """Save it, print each class's entry count, and exit with status 3 if an image was skipped."""
    curator.knowledge_base.save(path)
    names = curator.knowledge_base.header.class_names
    counts = curator.knowledge_base.entries.labels.bincount(minlength=len(names)).tolist()
    print_table(["Class", "Entries"], [[name, str(count)] for name, count in zip(names, counts, strict=True)])
    stderr.print(f"Wrote {path}", soft_wrap=True)
    if curator.skipped:
        raise typer.Exit(3)
