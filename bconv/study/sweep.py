"""Trains games × architectures × seeds. The same sweep, run again, goes on where it stopped."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from bconv.agents import make_agent
from bconv.envs.vector import require_engine
from bconv.study.curves import Curve, Curves
from bconv.study.sweep_plan import VARIED, SweepPlan
from bconv.train.config import TrainConfig
from bconv.train.device import choose_device
from bconv.train.folder import RunFolder
from bconv.train.memory import check_memory
from bconv.train.ranks import joined
from bconv.train.run import Run, open_run, resumed_config
from bconv.train.trainer import DivergedError

# Their defaults depend on the release or the machine, so new runs take them from the sweep's first.
_INHERITED = ("reward_discount", "engine")


def run_sweep(
    plan: SweepPlan,
    out: Path,
    device: str = "auto",
    follow: Callable[[Run], object] = lambda run: list(run.updates()),
) -> Curves | None:
    """`follow` trains one run to its end. Under torchrun, only the first process gets curves."""
    place = choose_device(device)
    with joined(place) as ranks:
        for config, resume in ranks.on_leader(lambda: _unfinished(plan, out, place, ranks.count)):
            folder = _folder(out, config).path
            try:
                with open_run(folder, asdict(config), resume, device) as run:
                    follow(run)
            except DivergedError as error:
                warnings.warn(f"the sweep goes on without {folder}: {error}", stacklevel=1)
        return read_curves(plan, out) if ranks.leads else None


def read_curves(plan: SweepPlan, out: Path) -> Curves:
    """From the runs as far as they have got."""
    configs = _configs(plan, out)
    seeds: dict[tuple[str, str], list[TrainConfig]] = {}
    for config in configs:
        seeds.setdefault((config.game, config.architecture), []).append(config)
    curves = [
        Curve.across(group[0], [_folder(out, config).read_metrics() for config in group])
        for group in seeds.values()
    ]
    shared = {k: v for k, v in asdict(configs[0]).items() if k not in VARIED}
    for name in _INHERITED:
        if len(values := sorted({getattr(config, name) for config in configs})) > 1:
            warnings.warn(f"the curves mix runs whose {name} differs: {values}", stacklevel=1)
            shared[name] = values
    return Curves(shared, curves)


def _folder(out: Path, config: TrainConfig) -> RunFolder:
    return RunFolder(out / config.game / config.architecture / f"seed{config.seed}")


def _unfinished(
    plan: SweepPlan, out: Path, device: torch.device, processes: int
) -> list[tuple[TrainConfig, bool]]:
    """Each with whether it has begun. What the last would refuse, days later, is refused now."""
    configs = [c for c in _configs(plan, out) if _folder(out, c).saved_steps() < c.total_steps]
    for config in {(c.architecture, c.engine): c for c in configs}.values():
        require_engine(config.engine)
        check_memory(config, device, processes)
    return [(config, _folder(out, config).config.exists()) for config in configs]


def _configs(plan: SweepPlan, out: Path) -> list[TrainConfig]:
    """The plan's runs, with the settings that those in `out` began with."""
    planned, begun = plan.configs(), {}
    for name in plan.architectures:
        with torch.device("meta"):
            make_agent(name, planned[0].kernel_size, planned[0].width, planned[0].hidden)
    inherited = [name for name in _INHERITED if name not in plan.settings]
    for config in planned:
        folder = _folder(out, config)
        if folder.config.exists():
            given = {k: v for k, v in asdict(config).items() if k not in inherited}
            begun[config] = resumed_config(folder, given)
        else:
            folder.refuse_existing_run()
    first = next(iter(begun.values()), planned[0])
    like_first = {name: getattr(first, name) for name in inherited}
    return [begun.get(config) or replace(config, **like_first) for config in planned]
