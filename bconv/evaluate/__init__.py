"""Plays episodes on held-out levels, and scores them as docs/mazes.md defines."""

from bconv.evaluate.episodes import Episode, play_levels, play_mazes
from bconv.evaluate.evaluation import evaluate, evaluate_env, evaluate_mazes
from bconv.evaluate.held_out import unseen_layouts, unseen_seeds
from bconv.evaluate.policy import Policy
from bconv.evaluate.scores import Comparison, Evaluation, Score
from bconv.evaluate.walks import walk_randomly

__all__ = [
    "Comparison",
    "Episode",
    "Evaluation",
    "Policy",
    "Score",
    "evaluate",
    "evaluate_env",
    "evaluate_mazes",
    "play_levels",
    "play_mazes",
    "unseen_layouts",
    "unseen_seeds",
    "walk_randomly",
]
