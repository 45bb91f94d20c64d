"""Compare a small AgentDet with a centred box and lite: python tests/benchmarks/agentdet.py DATASET OUT

Trains on the training split and scores the validation split. Results that are already in OUT are reused.
With `--rows updates regions orders`, it runs the few-shot comparisons instead.
"""

import argparse
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torchvision.ops import box_iou

from petdino_agentdet.agents import FrozenEncoders, Scout
from petdino_agentdet.blackboard import ImageFeatures
from petdino_agentdet.curator import Curator
from petdino_agentdet.detector import AgentDet
from petdino_agentdet.few_shot import FewShotSplit
from petdino_agentdet.knowledge_base import Header, KnowledgeBase
from petdino_agentdet.model_directory import CONFIG_FILE, ModelDirectory
from petdino_agentdet.pretrained import VisionEncoder
from petdino_agentdet.regions import SamProposer, SlicProposer, get_normalized_boxes
from petdino_agentdet.training import JudgeTrainer
from petdino_cli.console import show_training_progress
from petdino_core import Detections, evaluate, load, open_dataset
from petdino_core.data import Dataset, Sample
from petdino_core.evaluation import score
from petdino_core.files import write_atomically
from petdino_core.runtime import Runtime
from petdino_masks import DEFAULT_MODEL as DEFAULT_SAM

FINETUNING_OVERRIDES = {
    "batch": 2,
    "images_per_device": 2,
    "warmup_steps": 5,
    "alignment_rate": 3e-4,
    "steps": 30,
    "rate": 3e-4,
}


@contextmanager
def measure_time(description):
    wall_start = time.monotonic()
    cpu_start = time.process_time()
    yield
    cpu_seconds = time.process_time() - cpu_start
    print(f"  {description}: {cpu_seconds:.0f} s of CPU in {time.monotonic() - wall_start:.0f} s", flush=True)


def print_metrics(title, metrics, few_shot):
    groups = few_shot.summarize_metrics(metrics["per_class"]).items()
    print(title, *(f"{group}: AP50 {ap50:.1f}, AP {ap:.1f}" for group, (ap, ap50) in groups), sep=" | ", flush=True)


def fit_centred_box(dataset):
    """Return the centred box that matches the most boxes of `dataset` at an IoU of 0.5."""
    target_boxes = torch.cat([get_normalized_boxes(sample.load()) for sample in dataset])
    margins = torch.arange(0, 0.5, 0.025)
    top_left = torch.cartesian_prod(margins, margins)
    boxes = torch.cat([top_left, 1 - top_left], 1)
    return boxes[(box_iou(boxes, target_boxes) >= 0.5).sum(1).argmax()].numpy()


def evaluate_baselines(train_set, validation_set, knowledge_base, runtime, output_directory):
    box = fit_centred_box(train_set)
    scout = Scout(knowledge_base, FrozenEncoders.load(knowledge_base.header, runtime), threshold=0)
    names = validation_set.class_names
    labels = np.arange(len(names))
    constant_detections, scout_detections = [], []
    for sample in validation_set:
        image = sample.load().image
        boxes = np.tile(box * (image.size * 2), (len(names), 1))
        scout_scores = np.array(scout.score_classes(ImageFeatures(image), names))
        constant_detections.append(Detections(boxes, np.ones(len(names)), labels, names))
        scout_detections.append(Detections(boxes, scout_scores, labels, names))
    yield "Centred box, for every class", score(validation_set, constant_detections).metrics
    yield "Centred box, scored by Scout", score(validation_set, scout_detections).metrics
    lite_result = evaluate(load("lite"), validation_set, "visual-g", out=output_directory / "lite")
    yield "lite, 16 example images a class", lite_result.metrics


def evaluate_judge(stage, model, validation_set, runtime, output_directory):
    for references, variant in ("true", "with references"), ("false", "without references"):
        detector = AgentDet(model.override_settings([f"references={references}"]), runtime)
        variant_directory = output_directory / f"{stage} {variant}".replace(" ", "-")
        with measure_time("scoring"):
            metrics = evaluate(detector, validation_set, "text", out=variant_directory).metrics
            print_metrics(f"AgentDet {stage}, {variant}", metrics, model.knowledge_base.header.few_shot)
        print("  boxes:", *(f"{count} {kind}" for kind, count in detector.judge.box_counts.items()), flush=True)


def cache_outputs(owner, method_name, directory):
    """Return a context in which a method whose first argument is an image runs once, and is then read from disk."""
    method = getattr(owner, method_name)

    def load_output(instance, image, **options):
        key = "-".join(map(str, [ImageFeatures(image).digest, *options.values()]))
        path = directory / f"{key}.pt"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                torch.save(method(instance, image, **options), temporary_path)
        return torch.load(path)

    return patch.object(owner, method_name, load_output)


def build_knowledge_base(path, dataset, runtime, base_box_count=64, **header_fields):
    """Return the knowledge base at `path`, which is built first if it is missing."""
    if not path.exists():
        header = Header(class_names=dataset.class_names, dino="facebook/dinov2-small", **header_fields)
        with measure_time(path.name):
            Curator.from_dataset(dataset, header, runtime, base_box_count).knowledge_base.save(path)
    return KnowledgeBase.load(path)


def run_trainer(trainer):
    with measure_time("training"):
        if not trainer.run(show_training_progress).finished:
            raise SystemExit("Training stopped at a checkpoint; the same command resumes it.")


@dataclass
class FewShotBenchmark:
    """Novel split 1. A base Judge is trained without any box of a novel class, and then fine-tuned on the shots."""

    train_set: Dataset
    validation_set: Dataset
    runtime: Runtime
    directory: Path
    overrides: list[str]
    base_box_count: int
    """The boxes of each base class in the rows' knowledge bases."""

    def train_base_judge(self):
        knowledge_base = self.build_knowledge_base("base", shots=0, base_box_count=64)
        run_trainer(JudgeTrainer("small", self.train_set, knowledge_base, self.directory / "base", self.overrides))

    def finetune_judge(self, name, knowledge_base):
        """Continue from the base Judge on the images of the shots, and on as many other images."""
        if (self.directory / name / CONFIG_FILE).exists():
            return
        trainer = JudgeTrainer("small", self.train_set, knowledge_base, self.directory / name, FINETUNING_OVERRIDES)
        trainer.network.load_state_dict(ModelDirectory.load(self.directory / "base").weights, strict=False)
        builder = trainer.sample_builder
        shot_indices = set().union(*builder.shots.values())
        other_indices = np.random.default_rng(0).permutation(sorted(set(builder.image_indices) - shot_indices))
        builder.image_indices = [*sorted(shot_indices), *other_indices[: len(shot_indices)].tolist()]
        run_trainer(trainer)

    def compare_updates(self):
        for shots in 1, 5:
            name = f"{shots}-shot"
            static = self.build_knowledge_base(name, shots, self.base_box_count)
            self.finetune_judge(name, static)
            self.evaluate_novel_classes(f"{name}, static", name, static, self.validation_set)
            updated = self.update_knowledge_base(f"{name}-updated", static)
            is_new = (updated.entries.embeddings @ static.entries.embeddings.T).amax(1) < 1 - 1e-5
            new_names = [static.header.class_names[label] for label in updated.entries.labels[is_new]]
            novel_count = sum(new_name in static.header.few_shot.novel for new_name in new_names)
            print(f"  the update added {len(new_names)} entries, {novel_count} of novel classes")
            self.evaluate_novel_classes(f"{name}, updated", name, updated, self.validation_set)
        self.evaluate_novel_classes("5-shot, base Judge, novel images", "base", static, self.select_novel_images())

    def compare_regions(self):
        """SAM is slow, so the knowledge bases hold only the novel classes, and the images are those that show one."""
        self.finetune_judge("1-shot", self.build_knowledge_base("1-shot", 1, self.base_box_count))
        subset = self.select_novel_images()
        for name, sam in ("slic", None), ("sam", DEFAULT_SAM):
            knowledge_base = self.build_knowledge_base(f"1-shot-{name}", shots=1, base_box_count=0, sam=sam)
            self.evaluate_novel_classes(f"1-shot, {name}, novel images", "1-shot", knowledge_base, subset)
            proposer = SamProposer(sam, self.runtime) if sam else SlicProposer()
            best_ious = []
            for labelled in map(Sample.load, subset):
                best_ious += box_iou(get_normalized_boxes(labelled), proposer.propose_regions(labelled.image)).amax(1)
            print(f"  mean IoU of {len(best_ious)} objects with their best region: {np.mean(best_ious):.2f}")

    def compare_orders(self, image_count=8):
        """Time both orders on the same images, for all classes, alternating which goes first."""
        detector = self.load_detector("base", self.build_knowledge_base("5-shot", 5, self.base_box_count))
        images = [self.validation_set[index].load().image for index in range(image_count + 1)]
        prompts = detector.prepare(self.validation_set.class_names, tile=0)
        detector.rank(images.pop(), prompts)
        seconds = {"blackboard": 0.0, "chain": 0.0}
        for index, image in enumerate(images):
            for order in sorted(seconds, reverse=bool(index % 2)):
                detector.settings = detector.settings.model_copy(update={"order": order})
                start = time.perf_counter()
                detector.rank(image, prompts)
                seconds[order] += time.perf_counter() - start
            print(
                f"{index + 1} images:",
                *(f"{order} {total / (index + 1):.3f} s" for order, total in seconds.items()),
                flush=True,
            )

    def select_novel_images(self):
        images_by_name = zip(self.validation_set.class_names, self.validation_set.group_images_by_class(), strict=True)
        novel_names = FewShotSplit.from_name("voc1", 0).novel
        indices = {index for name, images in images_by_name if name in novel_names for index in images}
        return self.validation_set.subset(sorted(indices))

    def build_knowledge_base(self, name, shots, base_box_count, **options):
        path = self.directory / f"{name}.safetensors"
        few_shot = FewShotSplit.from_name("voc1", shots)
        return build_knowledge_base(path, self.train_set, self.runtime, base_box_count, few_shot=few_shot, **options)

    def update_knowledge_base(self, name, knowledge_base):
        """Add regions of the training images, without their labels."""
        path = self.directory / f"{name}.safetensors"
        if not path.exists():
            curator = Curator(knowledge_base, FrozenEncoders.load(knowledge_base.header, self.runtime))
            with measure_time(path.name):
                curator.add_images([sample.path for sample in self.train_set])
            curator.knowledge_base.save(path)
        return KnowledgeBase.load(path)

    def load_detector(self, judge_name, knowledge_base):
        model = ModelDirectory.load(self.directory / judge_name).replace_knowledge_base(knowledge_base)
        return AgentDet(model, self.runtime)

    def evaluate_novel_classes(self, title, judge_name, knowledge_base, dataset):
        detector = self.load_detector(judge_name, knowledge_base)
        few_shot = knowledge_base.header.few_shot
        prompts = detector.prepare(few_shot.novel, tile=0)
        with measure_time("scoring"):
            per_class = score(dataset, (detector.rank(sample.path, prompts) for sample in dataset)).metrics["per_class"]
            ap, ap50 = few_shot.summarize_metrics(per_class)[f"novel, {few_shot.shots}-shot"]
            print(f"{title} | {len(dataset)} images | novel: AP50 {ap50:.1f}, AP {ap:.1f}", flush=True)

    def run_rows(self, rows):
        with (
            cache_outputs(VisionEncoder, "__call__", self.directory / "patches"),
            cache_outputs(SamProposer, "segment_crop", self.directory / "regions"),
        ):
            if not (self.directory / "base" / CONFIG_FILE).exists():
                self.train_base_judge()
            if "updates" in rows:
                self.compare_updates()
            if "regions" in rows:
                self.compare_regions()
        if "orders" in rows:
            self.compare_orders()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("output_directory", metavar="out", type=Path)
    parser.add_argument("--novel", default="")
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--rows", nargs="+", default=["baselines", "untrained", "trained"])
    parser.add_argument("--set", nargs="+", default=[], dest="overrides", help="KEY=VALUE overrides of the recipe")
    parser.add_argument("--base-boxes", type=int, default=64, help="of each base class, in few-shot knowledge bases")
    arguments = parser.parse_args()
    train_set = open_dataset(arguments.dataset)
    validation_set = open_dataset(arguments.dataset, "val")
    output_directory = arguments.output_directory
    runtime = Runtime.choose()
    if {"updates", "regions", "orders"} & set(arguments.rows):
        benchmark = FewShotBenchmark(
            train_set, validation_set, runtime, output_directory, arguments.overrides, arguments.base_boxes
        )
        benchmark.run_rows(arguments.rows)
        return

    few_shot = FewShotSplit.from_name(arguments.novel, arguments.shots)
    knowledge_base = build_knowledge_base(output_directory / "kb.safetensors", train_set, runtime, few_shot=few_shot)
    trainer = JudgeTrainer("small", train_set, knowledge_base, output_directory / "model", arguments.overrides, runtime)
    if "baselines" in arguments.rows:
        with measure_time("baselines"):
            baselines = evaluate_baselines(train_set, validation_set, knowledge_base, runtime, output_directory)
            for title, metrics in baselines:
                print_metrics(title, metrics, few_shot)
    if "untrained" in arguments.rows:
        evaluate_judge("untrained", trainer.export_model(), validation_set, runtime, output_directory)
    if "trained" in arguments.rows:
        with measure_time("training"):
            if not trainer.run(show_training_progress).finished:
                return
        evaluate_judge(
            "trained", ModelDirectory.load(output_directory / "model"), validation_set, runtime, output_directory
        )


if __name__ == "__main__":
    main()
