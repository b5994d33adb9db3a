import pytest
import torch

from bconv.agents import make_agent
from bconv.train.config import TrainConfig
from bconv.train.folder import RunFolder
from bconv.train.games import make_games
from bconv.train.run import METHODS
from bconv.train.snapshot import Snapshot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SMALL_AGENT = {"kernel_size": 3, "width": 4, "hidden": 8}
# Four updates, which are long enough for episodes to end.
SHORT = {"steps": 256, "envs": 4, "rollout": 16, "epochs": 1, "minibatches": 2, **SMALL_AGENT}


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def make_trainer(device="cpu", **settings):
    config = TrainConfig.create(SHORT | settings)
    agent = make_agent(config.architecture, config.kernel_size, config.width, config.hidden)
    games = make_games(config, torch.device(device), config.envs, config.seed)
    return METHODS[config.method](agent.to(device), games, config)


def weights(agent):
    return torch.cat([weight.flatten() for weight in agent.parameters()])


def outcome(path, into=None):
    """All that a run leaves behind but its timings, in a form that == compares bit by bit."""
    folder = RunFolder(path)
    state = Snapshot.load(folder.state, into)
    tensors = {**state.checkpoint.agent.state_dict(), **state.optimiser, **state.statistics}
    return {
        **{name: tensor.numpy().tobytes() for name, tensor in tensors.items()},
        "saved steps": folder.saved_steps(),
        "config": folder.read_config(),
        "metrics": [
            {name: value for name, value in vars(row).items() if "second" not in name}
            for row in folder.read_metrics()
        ],
    }
