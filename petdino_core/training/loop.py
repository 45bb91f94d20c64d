"""The training loop: one code path for a CPU, one GPU and many GPUs."""

import logging
import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from petdino_core.distributed import gather
from petdino_core.errors import PetDinoError
from petdino_core.training.prefetching import SeededBatch, prefetch_batches, report_worker_failure
from petdino_core.training.run_directory import RunDirectory
from petdino_core.training.schedule import Schedule
from petdino_core.training.task import Task
from petdino_core.training.tracking import LogFunction, open_trackers
from petdino_core.training.weight_selection import WeightSelection

logger = logging.getLogger(__name__)

_PREFETCHED_STEPS = 2


@dataclass(frozen=True)
class StepReport:
    steps_done: int
    loss: float
    rate: float


@dataclass
class TrainingResult:
    """The field names are keys of `outcome` in checkpoint.pt."""

    steps_done: int = 0
    finished: bool = False
    """False if a signal stopped the run, at a checkpoint."""
    metrics: dict[str, float] = field(default_factory=dict)
    """From the latest validation."""
    skipped: list[str] = field(default_factory=list)
    """An error message for each unreadable image."""
    selected_step: int | None = None
    """With a `WeightSelection`, the step whose weights a finished run has; 0 means the starting weights."""


class _Requests(NamedTuple):
    """What to do after a step. The request of any rank applies to all of them."""

    stop: bool = False
    checkpoint: bool = False


def fit(
    task: Task,
    schedule: Schedule,
    run_directory: RunDirectory,
    accelerator: Accelerator,
    on_step: Callable[[StepReport], None] | None = None,
    worker_count: int = 2,
    selection: WeightSelection | None = None,
) -> TrainingResult:
    """Train to the end of `schedule`, resuming from the checkpoint in `run_directory` if there is one.

    With a `selection`, the run may end earlier, and it leaves `task` with the weights of the best validation.
    """
    settings = schedule.settings
    with (
        _report_out_of_memory(accelerator.device, settings.images_per_device),
        report_worker_failure(worker_count),
        open_trackers(accelerator, settings.trackers, run_directory.path) as log_scalars,
    ):
        loop = _TrainingLoop(task, schedule, run_directory, accelerator, log_scalars, selection)
        with _catch_stop_signals(loop.stop_requested):
            loop.validate_candidate()  # The starting weights, or those whose validation a stop postponed.
            if not loop.is_complete:
                loop.run_steps(on_step, worker_count)
        if loop.is_complete:
            loop.finish()
    return loop.result


@dataclass(eq=False)
class _TrainingLoop:
    task: Task
    schedule: Schedule
    run_directory: RunDirectory
    accelerator: Accelerator
    log_scalars: LogFunction
    selection: WeightSelection | None = None
    result: TrainingResult = field(default_factory=TrainingResult)

    def __post_init__(self) -> None:
        self.task.to(self.accelerator.device).train()
        self.parameters = {name: tensor for name, tensor in self.task.named_parameters() if tensor.requires_grad}
        lr_multipliers = self.task.get_lr_multipliers()
        by_multiplier = defaultdict(list)
        for name, parameter in self.parameters.items():
            by_multiplier[lr_multipliers.get(name, 1.0)].append(parameter)
        groups = [{"params": parameters, "multiple": multiplier} for multiplier, parameters in by_multiplier.items()]
        optimizer = torch.optim.AdamW(groups, weight_decay=self.schedule.settings.weight_decay, fused=True)
        self.model, self.optimizer = self.accelerator.prepare(self.task, optimizer)
        if state := self.run_directory.load_checkpoint():
            self._restore_state(state)
        self.stop_requested = threading.Event()
        self._last_save_time = time.monotonic()
        self._shared_requests = _Requests()

    @property
    def is_complete(self) -> bool:
        has_stopped_early = self.selection is not None and self.selection.should_stop
        return has_stopped_early or self.result.steps_done == self.schedule.step_count

    def run_steps(self, on_step: Callable[[StepReport], None] | None, worker_count: int) -> None:
        """Train until the run is complete or a signal stops it, and write a checkpoint."""
        with closing(self.load_steps(worker_count)) as steps:
            for batches, wait_seconds in steps:
                report = self.run_step(batches, wait_seconds)
                if on_step:
                    on_step(report)
                requests = self.get_requests()
                if self.is_complete or requests.stop:
                    self.save_checkpoint()
                    return
                if self.selection:
                    self.validate_candidate()
                elif self.schedule.is_validation_due(self.result.steps_done):
                    self.validate()
                if self.is_complete:
                    return
                if requests.checkpoint:
                    self.save_checkpoint()

    def validate_candidate(self) -> None:
        """Offer the current weights to the selection, if their validation is due and has not been done."""
        step = self.result.steps_done
        if not self.selection or self.selection.validated_step == step:
            return
        if step == 0 or self.schedule.is_validation_due(step):
            self.validate()
            self.selection.add_candidate(step, self.result.metrics, self.parameters)
            if self.is_complete:  # A rerun must not select again, since it may have other validation images.
                self.save_checkpoint()

    def finish(self) -> None:
        """The last validation is never reused, since its images and labels may have changed."""
        self.validate_candidate()
        if self.selection:
            self._load_parameters(self.selection.best_parameters)
            self.result.selected_step = self.selection.best_step
        self.result.finished = True
        self.result.metrics = {}
        if self.schedule.settings.validations:
            self.validate()

    def load_steps(self, worker_count: int) -> Generator[tuple[list[SeededBatch], float]]:
        """Yield each remaining step's micro-batches, each with its seed, and the seconds spent waiting for them."""
        rank = self.accelerator.process_index
        steps = range(self.result.steps_done, self.schedule.step_count)
        micro_batches = (item for step in steps for item in self.schedule.get_micro_batches(step, rank))
        count = len(range(rank, self.schedule.micro_batch_count, self.schedule.world_size))
        depth = _PREFETCHED_STEPS * count
        loaded = prefetch_batches(self.task, micro_batches, self.accelerator.device, worker_count, depth)
        with closing(loaded):
            for _ in steps:
                start_time = time.perf_counter()
                batches = list(islice(loaded, count))
                yield batches, time.perf_counter() - start_time

    def run_step(self, batches: list[SeededBatch], wait_seconds: float) -> StepReport:
        start_time = time.perf_counter()
        for message in (message for _, batch in batches for message in batch.skipped):
            if message not in self.result.skipped:
                logger.warning("Skipped %s", message)
                self.result.skipped.append(message)
        self.task.begin_step(self.result.steps_done / self.schedule.step_count)
        totals = self._accumulate_gradients(batches)
        device_norm = self.accelerator.clip_grad_norm_(self.parameters.values(), self.schedule.settings.clip_norm)
        losses, norm = self._read_scalars(totals, device_norm)
        loss = sum(losses.values())
        # In float16 a gradient overflow is routine: the scaler skips the step.
        if not math.isfinite(loss) or (not math.isfinite(norm) and self.accelerator.scaler is None):
            raise PetDinoError(
                f"The loss ({loss:.3g}) or its gradient is not finite at step {self.result.steps_done + 1}; "
                f"lower rate={self.schedule.settings.rate}. Any earlier checkpoint is intact."
            )
        learning_rate = self.schedule.get_learning_rate(self.result.steps_done)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["multiple"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.result.steps_done += 1
        scalars = losses | {"loss": loss, "rate": learning_rate, "gradient norm": norm}
        scalars["images per second"] = self.schedule.settings.batch / (wait_seconds + time.perf_counter() - start_time)
        scalars["data wait seconds"] = wait_seconds
        self.log_scalars(scalars, self.result.steps_done)
        return StepReport(self.result.steps_done, loss, learning_rate)

    def validate(self) -> None:
        self.result.metrics = self.task.validate()
        self.task.train()
        if self.result.selected_step is not None:  # The log already has these weights' metrics, at their own step.
            return
        self.log_scalars(self.result.metrics, self.result.steps_done)
        if self.result.metrics and self.accelerator.is_main_process:
            summary = ", ".join(f"{name} {value:.1f}" for name, value in self.result.metrics.items())
            logger.info("Step %d: %s", self.result.steps_done, summary)

    def get_requests(self) -> _Requests:
        """Several ranks must act alike, so they use the requests that they exchanged during the step."""
        return self._shared_requests if self.accelerator.num_processes > 1 else self._get_local_requests()

    def save_checkpoint(self) -> None:
        ranks = gather((self.task.get_rank_state(), self.result.skipped))
        if self.accelerator.is_main_process:
            self.result.skipped = sorted({message for _, skipped in ranks for message in skipped})
            state = {
                "outcome": vars(self.result),
                "parameters": {name: parameter.detach() for name, parameter in self.parameters.items()},
                "optimiser": self.optimizer.state_dict(),
                "scaler": self.accelerator.scaler and self.accelerator.scaler.state_dict(),
                "ranks": [rank_state for rank_state, _ in ranks],
                "selection": self.selection and vars(self.selection),
            }
            self.run_directory.save_checkpoint(state)
        self.accelerator.wait_for_everyone()
        self._last_save_time = time.monotonic()

    def _get_local_requests(self) -> _Requests:
        minutes = (time.monotonic() - self._last_save_time) / 60
        return _Requests(self.stop_requested.is_set(), minutes >= self.schedule.settings.checkpoint_minutes)

    def _make_scalar(self, value: float) -> Tensor:
        return torch.full((), float(value), device=self.accelerator.device)

    def _accumulate_gradients(self, batches: list[SeededBatch]) -> dict[str, Tensor]:
        """Return this rank's loss terms, on the device."""
        # Gradients are averaged over the ranks, so each rank divides by the mean of their weights.
        total_weight = self.accelerator.reduce(self._make_scalar(sum(batch.weight for _, batch in batches)), "sum")
        weight = total_weight.clamp_min(1) / self.accelerator.num_processes
        totals: dict[str, Any] = defaultdict(float)
        for number, (seed, batch) in enumerate(batches, 1):
            torch.manual_seed(seed)
            with nullcontext() if number == len(batches) else self.accelerator.no_sync(self.model):
                losses = {name: term / weight for name, term in self.model(batch).items()}
                self.accelerator.backward(sum(losses.values()))
            for name, term in losses.items():
                totals[name] += term.detach()
        return totals

    def _read_scalars(self, losses: dict[str, Tensor], norm: Tensor) -> tuple[dict[str, float], float]:
        """Average the step's scalars and requests over the ranks in one collective, and read them in one copy."""
        scalars = torch.stack([*losses.values(), norm, *map(self._make_scalar, self._get_local_requests())])
        *loss_means, mean_norm, stop, checkpoint = self.accelerator.reduce(scalars, "mean").tolist()
        self._shared_requests = _Requests(stop > 0, checkpoint > 0)
        return dict(zip(losses, loss_means, strict=True)), mean_norm

    def _load_parameters(self, tensors: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(tensors[name])

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.result = TrainingResult(**state["outcome"])
        self._load_parameters(state["parameters"])
        if selection_state := state.get("selection"):
            self.selection = WeightSelection(**selection_state)
        self.optimizer.load_state_dict(state["optimiser"])
        if state["scaler"] and self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(state["scaler"])
        self.task.load_rank_state(state["ranks"][self.accelerator.process_index % len(state["ranks"])])
        if self.accelerator.is_main_process:
            logger.info("Resuming after step %d of %d.", self.result.steps_done, self.schedule.step_count)


@contextmanager
def _report_out_of_memory(device: torch.device, images_per_device: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise PetDinoError(
            f"{device} is out of memory at images_per_device={images_per_device}; lower it with --set (in a new --out "
            "if there is a checkpoint), or resume with --set activation_checkpointing=true."
        ) from error


@contextmanager
def _catch_stop_signals(stop_requested: threading.Event) -> Iterator[None]:
    """Turn the first SIGINT or SIGTERM into a request to stop after this step. A second one has its usual effect."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def request_stop(number: int, frame: Any) -> None:
        stop_requested.set()
        if not torch.distributed.is_initialized():  # A launcher forwards the signal, so its ranks get it twice.
            signal.signal(number, previous_handlers[number])

    previous_handlers: dict[int, Any] = {number: signal.signal(number, request_stop) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
