"""Makes, calls and checks any agent: a module from frames to logits and values."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from bconv.agents import Checkpoint
from bconv.agents.device import device_of
from bconv.envs.factories import import_attribute, name_of
from bconv.envs.vector import Spaces
from bconv.storage import FilePath

_TRIAL_FRAMES = 3


def call_agent(agent: Callable[[Tensor], Any], frames: Tensor) -> Any:
    """The agent's outputs, with its logits in the place of a `Categorical` that it returns."""
    try:
        outputs = agent(frames)
    except ValueError as error:
        # A distribution refuses NaN as it is made, and torch has no error class for that.
        if "of distribution Categorical" in str(error):
            cause = str(error).partition(", but found")[0]
            raise FloatingPointError(f"the agent's policy is NaN or invalid: {cause}") from error
        raise
    return with_logits(outputs)


def with_logits(outputs: Any) -> Any:
    """Puts the logits in the place of a `Categorical` that comes first in an agent's outputs."""
    match outputs:
        case (Categorical() as policy, *others):
            return policy.logits, *others
    return outputs


def build_agent(agent: Any, spaces: Spaces) -> nn.Module:
    """Makes and checks an agent from a module, a factory, or the `module:name` of a factory.

    A factory is a function or a class. It gets those of the keywords `frame_shape` and `actions`
    that it has.
    """
    name = name_of(agent)
    if isinstance(agent, str):
        agent = import_attribute("agent", name) if ":" in name else None
        # A sweep's runs would all train the one module that a name stands for.
        if agent is None or isinstance(agent, nn.Module):
            raise ValueError(f"agent must name a function or a class as module:name; got {name!r}")
    if callable(agent) and not isinstance(agent, nn.Module):
        offered = {"frame_shape": spaces.frame_shape, "actions": spaces.actions}
        try:
            wanted = inspect.signature(agent).parameters
            agent = agent(**{key: value for key, value in offered.items() if key in wanted})
        except Exception as error:  # the user's code
            raise ValueError(
                f"agent {name!r} could not be made: {error!r}. It is called with no arguments but "
                "frame_shape and actions, if it has those"
            ) from error
    if not isinstance(agent, nn.Module):
        raise ValueError(f"agent {name!r} must give a torch.nn.Module; got {type(agent).__name__}")
    check_fit(agent, spaces)
    return agent


def check_fit(agent: nn.Module, spaces: Spaces) -> None:
    """Refuses an agent whose outputs do not fit. The call also gives lazy layers their weights."""
    count, frames = _TRIAL_FRAMES, _trial_frames(agent, spaces)
    duty = (
        f"the agent must map {spaces.dtype} frames {list(frames.shape)} to a pair of logits "
        f"{[count, spaces.actions]}, or a Categorical, and values {[count]}"
    )
    try:
        with torch.no_grad(), in_eval_mode(agent):
            outputs = call_agent(agent, frames)
    except Exception as error:  # the user's code
        raise ValueError(f"{duty}; it raised {error!r}") from error
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    found = [
        list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts
    ]
    logits = [count, spaces.actions]
    if found not in ([logits, [count]], [logits, [count, 1]]):
        raise ValueError(f"{duty}; it returned {' and '.join(map(str, found))}")


def check_learning(agent: nn.Module, spaces: Spaces) -> None:
    """Refuses an agent that cannot learn, by trying a backward pass.

    The agent keeps its state but loses its gradients, since an optimiser would go on applying an
    old gradient to a weight that has since been frozen.
    """
    if not any(weight.requires_grad for weight in agent.parameters()):
        raise ValueError("the agent has no weights to train")
    state = copy.deepcopy(agent.state_dict())
    try:
        logits, values = call_agent(agent, _trial_frames(agent, spaces))
        (logits.sum() + values.sum()).backward()
    except Exception as error:  # the user's code
        raise ValueError(
            f"the agent must allow a backward pass from its logits and values; it raised {error!r}"
        ) from error
    finally:
        agent.load_state_dict(state)
        agent.zero_grad()
    if logits.isneginf().any():  # the entropy would be NaN
        raise ValueError("the agent's logits must be finite; mask an action with -1e8, not -inf")
    # As logits they would train, but no action could become more than e times as likely as another.
    if spaces.actions > 1 and (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-5).all():
        raise ValueError("the agent returns probabilities; leave out the softmax, to give logits")


def _trial_frames(agent: nn.Module, spaces: Spaces) -> Tensor:
    """Zeros and ones: an agent may look them up as indices, or divide by a frame's deviation."""
    shape, generator = (_TRIAL_FRAMES, *spaces.frame_shape), torch.Generator().manual_seed(0)
    frames = torch.randint(2, shape, generator=generator)
    return frames.to(device_of(agent), getattr(torch, spaces.dtype))


@contextmanager
def in_eval_mode(agent: nn.Module) -> Iterator[None]:
    """Turns off dropout and a batch norm's updates, and then restores each layer's own mode."""
    training = [layer for layer in agent.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def load_checkpoint(path: FilePath, agent: nn.Module | None) -> Checkpoint:
    """`Checkpoint.load`, with advice for those who have no `into` to pass."""
    try:
        return Checkpoint.load(path, agent)
    except ValueError as error:
        if "into=module" not in str(error):
            raise
        raise ValueError(
            f"{path} holds an agent of your own, and bconv imports nothing that a file names; "
            "give it again with --agent module:factory, or agent= in Python"
        ) from error
