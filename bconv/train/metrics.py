"""Defines what each update reports."""

from dataclasses import dataclass

ACTIVITIES = ("environment", "inference", "learning")


@dataclass(frozen=True)
class Metrics:
    """One row of metrics.jsonl. A metric that is undefined in this update is None."""

    update: int
    steps: int
    episodes: int
    # Environments still in their first episode. While there are any, only quick episodes have
    # ended, which in Maze are all wins.
    first_episodes: int
    mean_return: float | None
    mean_length: float | None
    entropy: float
    policy_loss: float
    value_loss: float
    gradient_norm: float
    unexplained_variance: float | None
    learning_rate: float
    steps_per_second: float
    environment_seconds: float
    inference_seconds: float
    learning_seconds: float
    # PPO's, as means over the optimiser steps. Releases before 0.4.0 did not log them.
    approximate_kl: float | None = None
    clipped_share: float | None = None
