"""Settle what a run's settings leave open, and refuse a run that can't work, before anything starts."""

import copy
import dataclasses
import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from callboard.actors.evaluation import Evaluation
from callboard.actors.sources import Source
from callboard.actors.survey import Survey, survey
from callboard.core import names
from callboard.core.errors import InputError, RunError
from callboard.core.experiment import Experiment, Task
from callboard.core.interfaces import Algorithm
from callboard.core.machine import free_memory
from callboard.core.messages import Demonstrations
from callboard.core.networks import PolicyNetwork
from callboard.core.policy import Policy
from callboard.core.settings import given
from callboard.core.specs import DemonstrationSpec
from callboard.learner import initial
from callboard.replay import datasets, loading, sizes

MAX_PARAMETERS = 250_000_000


@dataclass
class Plan:
    """All that decides a run. `blocks` is its dataset, while the driver holds that."""

    algorithm: Algorithm
    source: Source | None
    task: Task
    repeats: bool
    evaluation: Evaluation
    eval_every: int  # 0 is never.
    config: dict[str, Any]
    blocks: list[Demonstrations] = field(default_factory=list)
    reference_scores: tuple[float, float] | None = None
    earlier: Policy | None = None  # That of --init-from.
    dataset_path: str | None = None  # Where a buffer that is lost can be filled from again.

    def __post_init__(self) -> None:
        self.checksum = _checksum(self.blocks)

    @property
    def subject(self) -> str:
        return str(self.config.get("env") or self.config["dataset"])

    def take_blocks(self) -> Iterator[Demonstrations]:
        """The driver lets go of each, unless it could not read it again."""
        if self.dataset_path is None:
            yield from self.blocks
            return
        if sum(len(block.actions) for block in self.blocks) < self.task.demonstrations:
            self.blocks.clear()
            spaces = self.task.spaces if self.source else None
            self.blocks = loading.load(datasets.open_dataset(self.dataset_path), spaces, free_memory()).blocks
            if _checksum(self.blocks) != self.checksum:
                raise RunError(f"The dataset {self.dataset_path} has changed since the run began.")
        while self.blocks:
            yield self.blocks.pop()

    def policy(self, arrays: dict[str, Any]) -> Policy:
        return Policy(
            self.algorithm.policy(self.task),
            arrays,
            self.source.recipe if self.source else {},
            self.task.native,
        )


def plan(
    algorithm: Algorithm, source: Source | None, experiment: Experiment, earlier: Policy | None = None
) -> Plan:
    surveyed = survey(source, experiment.native, experiment.envs) if source else None
    dataset = loaded = None
    if experiment.dataset is not None:
        dataset = datasets.open_dataset(experiment.dataset)
        loaded = loading.load(dataset, surveyed.spaces if surveyed else None, free_memory())
        surveyed = surveyed or Survey(loaded.spaces, False, True, ())
    if surveyed is None:
        raise InputError(
            "No environment was named. Give one, as in --env CartPole-v1, or for gan-bc a --dataset."
        )
    task = _task(algorithm, experiment, surveyed, loaded.rows if loaded else 0, earlier)
    _refuse_unworkable(algorithm, task, earlier)

    eval_every = experiment.eval_every
    if eval_every is None:
        eval_every = -(-task.steps // 10) if loaded and source else 0
    if eval_every and not source:
        raise InputError("--eval-every needs an environment to play. Give one, with --env.")
    resolved = vars(experiment) | {
        name: getattr(task, name) for name in ("native", "tile", "horizon", "precision")
    }
    if dataset:
        resolved |= {"dataset": dataset.name, "steps": None}
    for name in ("init_from", "encoder"):
        resolved[name] = resolved[name] and names.name_of(resolved[name])
    config = {
        "algorithm": algorithm_name(type(algorithm)),
        **(source.recipe | {"info_keys": source.info_keys} if source else {}),
        **{
            name: value
            for name, value in (resolved | vars(algorithm)).items()
            if value is not None and name[0] != "_"
        },
    }
    evaluation = Evaluation(episodes=experiment.eval_episodes, seed=task.seed)
    blocks, scores = (loaded.blocks, dataset.reference_scores) if loaded and dataset else ([], None)
    path = experiment.dataset if isinstance(experiment.dataset, str) else None
    return Plan(
        algorithm,
        source,
        task,
        surveyed.repeats,
        evaluation,
        eval_every,
        config,
        blocks,
        scores,
        earlier,
        path,
    )


def _checksum(blocks: list[Demonstrations]) -> int:
    """Of each leaf over all rows, so that it does not depend on where the blocks were cut."""
    leaves = zip(*([*block.observations, block.actions] for block in blocks), strict=True)
    sums = [functools.reduce(lambda crc, part: zlib.crc32(part.tobytes(), crc), leaf, 0) for leaf in leaves]
    return zlib.crc32(repr(sums).encode())


def algorithm_name(cls: Any) -> str:
    """One of the user's goes by `module:Class`, so that `resume` finds it."""
    return str(cls.name) if cls.__module__.startswith("callboard.learner.") else names.name_of(cls)


def _task(
    algorithm: Algorithm, experiment: Experiment, surveyed: Survey, rows: int, earlier: Policy | None
) -> Task:
    has_images = surveyed.spaces.has_images
    encoder = names.resolve(experiment.encoder)  # One on a GPU would give each actor a CUDA context.
    task = Task(
        spaces=surveyed.spaces,
        steps=experiment.steps,
        seed=experiment.seed,
        envs=experiment.envs,
        lag=experiment.lag,
        native=surveyed.native,
        tile=experiment.tile or min(experiment.envs, 16 if has_images else 64),
        horizon=experiment.horizon or experiment.steps,
        compile=experiment.compile,
        precision=experiment.precision or ("mixed" if has_images else "float32"),
        threads=experiment.threads,
        max_lag=experiment.max_lag if experiment.pacing == "free" and not rows else 0,
        stack_axes=surveyed.stack_axes,
        demonstrations=rows,
        encoder=copy.deepcopy(encoder).cpu() if isinstance(encoder, torch.nn.Module) else encoder,
        initial=(earlier.spec, earlier.arrays) if earlier else None,
    )
    spec = algorithm.buffer(task)
    if not isinstance(spec, DemonstrationSpec):
        if rows:
            raise InputError(
                f"{algorithm.name} learns from an environment, and takes no --dataset. Try gan-bc."
            )
        return task
    if not rows:
        raise InputError(f"{algorithm.name} learns from demonstrations. Give them with --dataset.")
    if "steps" in given(experiment):
        raise InputError(f"{algorithm.name} takes no environment steps. Set its length with --updates.")
    return dataclasses.replace(task, steps=spec.updates, horizon=experiment.horizon or spec.updates)


def _refuse_unworkable(algorithm: Algorithm, task: Task, earlier: Policy | None) -> None:
    spec = algorithm.policy(task)
    with torch.device("meta" if spec.encoder is None else "cpu"):
        parameters = sum(tensor.numel() for tensor in PolicyNetwork(spec).parameters())
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The policy would have {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Lower --hidden."
        )
    sizes.refuse_unworkable(algorithm.buffer(task), task)
    if earlier:
        initial.refuse_misfit(earlier.spec, spec)
        initial.start_from(PolicyNetwork(spec), task)
