"""What each of two processes does under torchrun, for test_ranks.py to inspect."""

import sys
import weakref
from pathlib import Path

import pytest
import torch

from bconv.cli import main
from bconv.study.sweep import run_sweep
from bconv.study.sweep_plan import SweepPlan
from bconv.train.clock import Clock
from bconv.train.ppo import PPO
from bconv.train.ranks import process_group
from bconv.train.run import train
from tests.train.own import MINIGRID, Agent
from tests.train.support import SHORT, flags, make_trainer, weights


def shared_update(ranks):
    """Two epochs on one rollout, which this process plays in a share of the games."""
    torch.manual_seed(0)
    whole = make_trainer(envs=16, epochs=2, minibatches=1, learning_rate=1e-3)
    # The averaged gradients must reach weights that are not contiguous in the right order.
    whole.agent.to(memory_format=torch.channels_last)
    rollout = whole.collector.collect(whole.generator(), Clock())
    rollout.rewards[3, 2] = rollout.rewards[9, 12] = 10  # so that both shares move the statistics
    mine = ranks.share(16)
    share = PPO(whole.agent, whole.collector.groups, whole.config, ranks)
    share.collector.frames = whole.collector.frames[:, mine]
    share.collector.collect = lambda *_: rollout._make(column[:, mine] for column in rollout)
    before = weights(share.agent)
    metrics = {k: v for k, v in vars(share.update()).items() if v and "second" not in k}
    return weights(share.agent).detach() - before.detach(), metrics


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with process_group(torch.device("cpu")) as ranks:
        group = weakref.ref(torch.distributed.group.WORLD)
        update = shared_update(ranks)
        command = ["train", *flags(SHORT), "--device=cpu", "--json"]
        statuses = [
            main([*command, *more])
            for more in (
                [f"--out={out}/four"],
                [f"--out={out}/two", "--steps=128"],
                [f"--out={out}/two", "--resume"],
                [f"--out={out}/two"],
                [f"--out={out}/odd", "--envs=3"],
            )
        ]
        # Each process has other weights at first, and its own batch norm.
        torch.manual_seed(ranks.rank)
        agents = [Agent((7, 7, 3), 7) for _ in range(2)]
        own = {"env": MINIGRID, "envs": 4, "rollout": 8, "minibatches": 2, "device": "cpu"}
        train(out / "own four", agent=Agent, steps=128, **own)
        train(out / "own two", agent=Agent, steps=64, **own)
        train(out / "own two", agent=agents[0], steps=128, resume=True, **own)
        train(out / "own given", agent=agents[1], steps=64, **own)
        torch.save([agent.state_dict() for agent in agents], out / f"own{ranks.rank}.pt")
        plan, trained = SweepPlan(["maze"], seeds=2, settings=SHORT | {"steps": 64}), []

        def follow(run):
            trained.append((run.config.architecture, run.config.seed, run.ranks.count))
            list(run.updates())

        curves = run_sweep(plan, out / "sweep", "cpu", follow)
        with pytest.raises(FileNotFoundError, match="process 1 does not see"):
            run_sweep(plan, out / f"disk{ranks.rank}", "cpu")
        torch.save((trained, curves and curves.to_json()), out / f"sweep{ranks.rank}.pt")
        torch.save((update, statuses), out / f"rank{ranks.rank}.pt")
    assert group() is None, "its threads would outlive the interpreter"
