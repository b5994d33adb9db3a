"""Trains the runs of a sweep. The same sweep, run again, goes on where it stopped."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

from bconv.agents import make_agent
from bconv.envs.vector import require_engine
from bconv.limits import check_size
from bconv.study.curves import Curve, Curves
from bconv.study.sweep_plan import MOST_JOBS, VARIED, SweepPlan
from bconv.train.config import TrainConfig
from bconv.train.device import choose_device
from bconv.train.folder import RunFolder
from bconv.train.forward import DivergedError
from bconv.train.jobs import choose_jobs
from bconv.train.memory import check_memory
from bconv.train.ranks import ALONE, Ranks, process_group
from bconv.train.run import Run, open_run
from bconv.train.start import Request, resumed_config
from bconv.train.workers import run_all

# Their defaults depend on the release or the machine, so new runs take them from the sweep's first.
_INHERITED = ("reward_discount", "engine")


def _to_the_end(run: Run) -> None:
    for _ in run.updates():
        pass


def run_sweep(
    plan: SweepPlan,
    out: Path,
    device: str = "auto",
    follow: Callable[[Run], object] = _to_the_end,
    jobs: int | None = 1,
) -> Curves | None:
    """Trains the plan's unfinished runs in the folder `out`, and gives the curves of all.

    `follow` trains one run to its end. `jobs` runs train at once on `device`; None stands for as
    many as suit it. Several jobs are processes of their own, so `follow` must then be picklable,
    and a script needs the `if __name__ == "__main__"` guard. Under torchrun each process takes its
    share of the runs, and only the first gets curves.

        curves = run_sweep(SweepPlan(["maze"], seeds=3), Path("runs/maze"), jobs=3)
    """
    if jobs is not None:
        check_size("jobs", jobs, MOST_JOBS)
    place = choose_device(device)
    with process_group(place) as ranks:
        unfinished = ranks.on_leader(lambda: _unfinished(plan, out, place, jobs or 1))
        _check_shared(out, ranks)
        with ranks.independently():
            mine = _share(unfinished, ranks)
            at_once = choose_jobs(mine, place, jobs)
            work = functools.partial(_train, out=out, device=device, follow=follow, jobs=at_once)
            with closing(run_all(work, mine, at_once)) as failures:
                for failure in filter(None, failures):
                    warnings.warn(failure, stacklevel=1)
        return read_curves(plan, out) if ranks.is_leader else None


def _train(
    config: TrainConfig, out: Path, device: str, follow: Callable[[Run], object], jobs: int
) -> str | None:
    """Trains one run. Returns why it stays unfinished, or None if it finished."""
    folder = _folder(out, config)
    try:
        with open_run(folder.path, asdict(config), folder.config.exists(), device, jobs) as run:
            follow(run)
    except DivergedError as error:
        return f"the sweep goes on without {folder.path}: {error}"
    return None


def _share(configs: Sequence[TrainConfig], ranks: Ranks) -> list[TrainConfig]:
    """This process's runs, in the plan's order. Each architecture is dealt out evenly."""
    mine = set(sorted(configs, key=lambda config: config.architecture)[ranks.rank :: ranks.count])
    return [config for config in configs if config in mine]


def _check_shared(out: Path, ranks: Ranks) -> None:
    """Refuses a folder that not all processes see, since the curves would miss their runs."""
    if ranks.count == 1:
        return
    with ExitStack() as stack:

        def mark() -> str:
            out.mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(NamedTemporaryFile(dir=out)).name).name

        sees = ranks.gather((out / ranks.on_leader(mark)).exists())
    if not all(sees):
        raise FileNotFoundError(
            f"process {sees.index(False)} does not see the first one's {out}; each writes its own "
            "runs, so choose a folder on a disk that all machines share"
        )


def read_curves(plan: SweepPlan, out: Path) -> Curves:
    """Computes the curves from the runs as far as they have got."""
    configs = _configs(plan, out)
    seeds: dict[tuple[str, str], list[TrainConfig]] = {}
    for config in configs:
        seeds.setdefault((config.game, config.architecture), []).append(config)
    curves = [
        Curve.across(group[0], [_folder(out, config).read_metrics() for config in group])
        for group in seeds.values()
    ]
    # The first run is an architecture's, if there is any, and so has the sizes that were given.
    shared = {k: v for k, v in asdict(configs[0]).items() if k not in VARIED}
    shared["agent"] = " ".join(plan.agents)
    for name in _INHERITED:
        if len(values := sorted({getattr(config, name) for config in configs})) > 1:
            warnings.warn(f"the curves mix runs whose {name} differs: {values}", stacklevel=1)
            shared[name] = values
    return Curves(shared, curves)


def _folder(out: Path, config: TrainConfig) -> RunFolder:
    return RunFolder(out / config.game / config.architecture / f"seed{config.seed}")


def _unfinished(plan: SweepPlan, out: Path, device: torch.device, jobs: int) -> list[TrainConfig]:
    """The runs that are left. It refuses now what one of them would refuse days later."""
    configs = [c for c in _configs(plan, out) if _folder(out, c).saved_steps() < c.total_steps]
    for config in {(c.architecture, c.engine): c for c in configs}.values():
        require_engine(config.engine)
        request = Request(asdict(config))
        request.check_frames()
        check_memory(config, device, jobs=min(jobs, len(configs)), spaces=request.spaces)
        if config.agent or config.env:
            request.start(config, ALONE)  # makes the agent, and tries it on the frames
    return configs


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
