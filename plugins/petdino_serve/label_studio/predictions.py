"""Label Studio's predictions: pre-annotations of tasks, and suggestions for the boxes that an annotator draws."""

import asyncio
import hashlib
import json
import logging
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from petdino_core import PetDinoError
from petdino_core.errors import UsageError
from petdino_core.labelling import Box, UserAnnotations, get_run_settings, make_label_studio_region, make_records
from petdino_datasets.label_studio import parse_percent_boxes
from petdino_serve.label_studio.client import LabelStudioClient
from petdino_serve.label_studio.interface import Interface
from petdino_serve.service import DetectionService, Query, Result, convert_to_pixels

logger = logging.getLogger(__name__)

BATCH_TIMEOUT = 60
"""In seconds. Label Studio waits 100 s for all tasks of a request together."""
_MAX_CONCURRENT_TASKS = 16

type Json = dict[str, Any]


class Task(BaseModel):
    id: int = Field(0, description="Needed for an image in cloud storage.")
    data: dict[str, Any] = Field(description="Holds the image's location, under the key that the interface names.")


class Prediction(BaseModel):
    result: list[dict[str, Any]] = Field(description="One `rectanglelabels` region for each object.")
    score: float = Field(description="The mean score of the detections.")
    model_version: str = Field(description="As from `POST /setup`.")


class ProjectPredictor:
    """Predicts for one labelling interface: the server's classes that it has labels for, or else its labels by name."""

    def __init__(self, service: DetectionService, client: LabelStudioClient, interface: Interface) -> None:
        self._service = service
        self._client = client
        self._interface = interface
        prompts = service.prompts
        self._query = Query()
        if prompts is None and interface.labels and "text" in service.detector.prompt_kinds:
            self._query = Query(names=list(dict.fromkeys(label.value for label in interface.labels)))
            prompts = service.detector.prepare(self._query.names)
        class_names = prompts.class_names if prompts else ()
        self._stored_names = interface.match_labels(class_names)
        self.unmatched_names = [name for name in class_names if name not in self._stored_names]
        settings: list[object] = [service.detector.fingerprint, self._stored_names]
        if prompts:
            settings += [get_run_settings(prompts), service.compute_thresholds(prompts, {}).tolist()]
        self.model_version = "petdino-" + hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
        """Label Studio skips a task that has a prediction of this version, so it covers all that affects one."""

    async def annotate_tasks(self, tasks: Sequence[Task]) -> list[Prediction | list[Prediction]]:
        """Return one item for each task. An empty list stores no prediction, so the task is requested again later.

        Label Studio responds to a single item for several tasks by requesting them singly, each with its own timeout.
        """
        if not self._stored_names:
            return [[] for _ in tasks]
        results: list[Prediction | list[Prediction]] = [[] for _ in tasks]
        errors = []
        pending_tasks = enumerate(tasks)

        async def annotate_pending_tasks() -> None:
            for index, task in pending_tasks:
                try:
                    result = await self._detect_task(task, self._query)
                except PetDinoError as error:
                    errors.append((task, error))
                else:
                    results[index] = self._make_prediction(_list_boxes(result, self._stored_names), result.size)

        try:
            async with asyncio.timeout(BATCH_TIMEOUT if len(tasks) > 1 else None), asyncio.TaskGroup() as group:
                for _ in range(min(_MAX_CONCURRENT_TASKS, self._service.limits.max_queue)):
                    group.create_task(annotate_pending_tasks())
        except TimeoutError:
            logger.info("%d tasks take over %d s, so Label Studio will send them singly.", len(tasks), BATCH_TIMEOUT)
            return [[]]
        if errors and len(errors) == len(tasks):
            raise errors[0][1]
        for task, task_error in errors:
            logger.warning("No prediction for task %d: %s", task.id, task_error)
        return results

    async def suggest_regions(self, task: Task, regions: Sequence[Json]) -> Prediction:
        """Return the objects like the drawn boxes. `regions` are all that have the label of the last one drawn.

        Accepting suggestions deletes the boxes drawn with the smart tool, which cannot be told from other drawn boxes.
        So all drawn regions are returned too, under their own ids, which makes each replace itself.
        """
        drawn_regions = [region for region in regions if region.get("origin", "manual") == "manual"]
        examples = _group_boxes(drawn_regions, self._service.limits.max_boxes)
        if not examples:
            return self._make_prediction([], (0, 0))
        result = await self._detect_task(task, Query(boxes=examples, is_percent=True))
        existing_boxes = convert_to_pixels(_group_boxes(regions, len(regions)), result.size)
        existing = [Box(name, corners) for name, class_boxes in existing_boxes.items() for corners in class_boxes]
        detected = _list_boxes(result, {name: name for name in examples})
        merged = UserAnnotations(existing, complete=False).merge_detections(detected)
        prediction = self._make_prediction([box for box in merged if box.score is not None], result.size)
        prediction.result = [*drawn_regions, *prediction.result]
        return prediction

    async def _detect_task(self, task: Task, query: Query) -> Result:
        location = task.data.get(self._interface.data_key)
        if not isinstance(location, str):
            raise UsageError(f"data.{self._interface.data_key} must be an image's path or URL, not {location!r:.60}.")
        async with aclosing(self._client.stream_image(location, task.id, self._service.limits)) as chunks:
            return await self._service.detect_image(chunks, query)

    def _make_prediction(self, boxes: Sequence[Box], size: tuple[int, int]) -> Prediction:
        """A suggestion replaces any region with its id, and without an `origin` counts as drawn once it is accepted."""
        interface = self._interface
        fields = {"from_name": interface.control_name, "to_name": interface.image_name, "origin": "prediction"}
        regions = [make_label_studio_region(box, secrets.token_hex(5), size) | fields for box in boxes]
        score = fmean(box.score or 0 for box in boxes) if boxes else 0
        return Prediction(result=regions, score=round(score, 4), model_version=self.model_version)


def _list_boxes(result: Result, stored_names: Mapping[str, str]) -> list[Box]:
    records = (record for record in make_records(result.detections) if record["label"] in stored_names)
    return [Box(stored_names[record["label"]], record["box"], record["score"]) for record in records]


def _group_boxes(regions: Sequence[Json], max_count: int) -> dict[str, list[Sequence[float]]]:
    """Return the last `max_count` boxes by label, in percent."""
    try:
        named_boxes = parse_percent_boxes(list(regions))
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"params.context.result has a malformed region: {error!r}.") from error
    boxes: dict[str, list[Sequence[float]]] = defaultdict(list)
    for name, corners in named_boxes[-max_count:]:
        boxes[name].append(corners)
    return dict(boxes)
