"""Trains Bimpala with biases, and the ReLU baseline, on Heist; then scores both on unseen levels.

    python examples/heist.py FOLDER [STEPS]

The default of a few thousand steps only shows the workflow. Heist takes millions.
"""

import sys
from pathlib import Path

from bconv.envs.games import Levels
from bconv.evaluate import Policy, evaluate
from bconv.train.run import train

folder, steps = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 4096
small = {"kernel_size": 3, "width": 16, "envs": 16, "rollout": 32}
for architecture in ("bimpala-bias", "relu"):
    agent = train(
        folder / architecture, game="heist", architecture=architecture, steps=steps, **small
    )
    found = evaluate(
        Policy(agent), [Levels("heist")], max(2, min(steps // 512, 1000)), game="heist"
    )
    scores = found.sets["unseen_seeds"]
    print(
        f"{architecture}: solves {scores.agent.success:.0%}; at random, {scores.random.success:.0%}"
    )
