"""Times the public functions and the commands, each on a small input and on a large one.

python bench/interfaces.py [WORD ...]    # only the rows whose names hold one of the words

Each row gives a first call on the small input, a second one, and one call on the large input.
The layers are compared with plain PyTorch by `bconv bench`.
"""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

import bconv
from bconv import agents, algebra, evaluate, study
from bconv.envs import maze_engine, maze_paths, maze_text
from bconv.envs.games import Levels
from bconv.report import spectrum_plots

Calls = dict[str, Callable[[], object]]
BLOCK = "conv_seqs.1.res_block0"
TRAINED_ON = [Levels("maze")]
FOLDER = Path(tempfile.mkdtemp())
_numbers = itertools.count()


def new_path() -> Path:
    return FOLDER / str(next(_numbers))


class Product(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b = (nn.Conv2d(24, 24, 5, padding=2) for _ in "ab")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.a(x) * self.b(x)


def spectra(large: bool) -> Calls:
    """5×5, 6→10 along 3 directions, on 2 images; or 96→160 along 40, on 16."""
    inputs, outputs, count, images = (96, 160, 40, 16) if large else (6, 10, 3, 2)
    layer, other = (bconv.BConv2D(inputs, outputs, 5, padding=2, bias=True) for _ in "ab")
    directions, x = torch.randn(count, outputs), torch.randn(images, inputs, 20, 20)
    s, t = (bconv.decompose(each, directions).detach() for each in (layer, other))
    channels, saved = bconv.decompose(layer).detach(), new_path()
    s.save(saved)
    edited, shown = bconv.keep_filters(layer, 4, s), s[:8].top(6)
    return {
        "decompose": lambda: bconv.decompose(layer, directions),
        "decompose, backward": lambda: (
            bconv.decompose(layer, directions).eigenvalues.sum().backward()
        ),
        "decompose, channels": lambda: bconv.decompose(layer),
        "b_sym": lambda: bconv.b_sym(layer, directions),
        "Spectrum.activations": lambda: s.activations(x),
        "Spectrum.contributions": lambda: s.contributions(x),
        "Spectrum.reconstruct": lambda: s.reconstruct(x),
        "Spectrum.reconstruct, channels": lambda: channels.reconstruct(x),
        "Spectrum.save": lambda: s.save(new_path()),
        "Spectrum.load": lambda: bconv.Spectrum.load(saved),
        "form_similarity": lambda: bconv.form_similarity(s, t),
        "form_similarity, pairwise": lambda: bconv.form_similarity(s, t, pairwise=True),
        "eigenvalue_similarity": lambda: bconv.eigenvalue_similarity(s, t, pairwise=True),
        "keep_filters": lambda: bconv.keep_filters(layer, 4, s),
        "keep_filters, channels": lambda: bconv.keep_filters(layer, 1),
        "remove_filters": lambda: bconv.remove_filters(layer, 4, directions),
        "an edited layer": lambda: edited(x),
        "plot_spectrum": lambda: spectrum_plots.plot_spectrum(s).savefig(new_path()),
        "plot_filters": lambda: spectrum_plots.plot_filters(shown).savefig(new_path()),
        "plot_maps": lambda: spectrum_plots.plot_maps(shown, shown.contributions(x)[0]).savefig(
            new_path()
        ),
    }


def models(large: bool) -> Calls:
    """2 blocks and an agent 8 wide; or 200 blocks and one 96 wide."""
    model = nn.Sequential(*(Product() for _ in range(200 if large else 2)))
    agent, saved, exported = bconv.Bimpala(5, 96 if large else 8), new_path(), new_path()
    agents.save(agent, saved)
    agents.export(agent, exported)
    return {
        "fuse": lambda: bconv.fuse(model, verbose=False),
        "save": lambda: agents.save(agent, new_path()),
        "export": lambda: agents.export(agent, new_path()),
        "load": lambda: bconv.load(saved),
        "load, state_dict": lambda: bconv.load(exported),
    }


def mazes(large: bool) -> Calls:
    """5 mazes; or 2,000, of which an agent plays 200."""
    count, played = (2000, 200) if large else (5, 5)
    found = list(maze_engine.level_mazes(range(777, 777 + count)))
    texts, policy = [*map(maze_text.format_maze, found)], evaluate.Policy(bconv.load("maze"))
    return {
        "level_mazes": lambda: list(maze_engine.level_mazes(range(count), "hard")),
        "render": lambda: maze_engine.render(found),
        "parse_maze": lambda: [*map(maze_text.parse_maze, texts)],
        "format_maze": lambda: [*map(maze_text.format_maze, found)],
        "shortest_path": lambda: [*map(maze_paths.shortest_path, found)],
        "unseen_seeds": lambda: evaluate.unseen_seeds(TRAINED_ON, count),
        "unseen_layouts": lambda: evaluate.unseen_layouts(TRAINED_ON, count),
        "walk_randomly": lambda: evaluate.walk_randomly(found),
        "play_mazes": lambda: evaluate.play_mazes(policy, found[:played]),
        "play_levels": lambda: evaluate.play_levels(policy, Levels("maze", 555, 999), played),
        "evaluate": lambda: evaluate.evaluate(policy, TRAINED_ON, played),
    }


def studies(large: bool) -> Calls:
    """40 mazes, of which 4 are played; or 1,000 and 100."""
    count, played = (1000, 100) if large else (40, 4)
    agent, source = bconv.load("maze"), study.MazeSource(TRAINED_ON, "easy")
    found = source.full_size(count, part=1)
    cheese = study.cheese_examples(found)
    frames, probe = torch.from_numpy(cheese.frames), study.fit_probe(agent, BLOCK, cheese)
    filters, few = study.probe_filters(agent, probe), found[:played]

    @torch.no_grad()
    def acting(edit: AbstractContextManager) -> object:
        with edit:
            return agent(frames[:played])

    return {
        "MazeSource.full_size": lambda: source.full_size(count, part=2),
        "cheese_examples": lambda: study.cheese_examples(found, elsewhere=True),
        "mouse_examples": lambda: study.mouse_examples(found),
        "movement_examples": lambda: study.movement_examples(found),
        "activations": lambda: study.activations(agent, frames, BLOCK),
        "fit_probe": lambda: study.fit_probe(agent, BLOCK, cheese),
        "probe_layers": lambda: study.probe_layers(agent, cheese),
        "probe_filters": lambda: study.probe_filters(agent, probe),
        "score_pair": lambda: study.score_pair(agent, probe, cheese),
        "portray_pair": lambda: study.portray_pair(agent, probe, cheese),
        "action_spectra": lambda: study.action_spectra(agent),
        "split_decision": lambda: study.split_decision(agent, frames[0]),
        "ablated": lambda: acting(study.ablated(agent, "all-convs", 1)),
        "steer": lambda: acting(study.steer(agent, filters, cheese.frames[-played:])),
        "ablate": lambda: study.ablate(agent, "last-conv", [1], few),
        "measure_steering": lambda: study.measure_steering(agent, filters, few, found[-played:]),
    }


def tables(large: bool) -> Calls:
    """Multiplication modulo 11 or 251; 2 seeds, 300 steps."""
    size, plan = 251 if large else 11, algebra.AlgebraPlan(seeds=2, steps=300)
    task, saved = algebra.make_task("mul", size), new_path()
    saved.write_text(
        "\n".join(",".join(str(a * b % size) for b in range(size)) for a in range(size))
    )
    model = algebra.train_seeds(task, "bilinear", plan)[0].model
    return {
        "load_table": lambda: algebra.load_table(saved),
        "train_seeds": lambda: algebra.train_seeds(task, "swiglu", plan),
        "from_weights": lambda: algebra.from_weights(model, task),
        "from_logits": lambda: algebra.from_logits(model, task),
        "run_algebra": lambda: algebra.run_algebra([task], plan),
    }


def commands(large: bool) -> Calls:
    """Start-up included."""

    def run(line: str) -> None:
        words = line.format(out=new_path()).split()
        cache = {"BCONV_CACHE_DIR": str(new_path())}
        command = [sys.executable, "-m", "bconv", *words]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | cache)

    rollout = "--envs 48 --rollout 96" if large else "--envs 4 --rollout 8"
    lines = [
        "--help",
        "doctor",
        f"eval maze --levels {600 if large else 3}",
        f"ablate maze --target last-conv --k 1 --levels {150 if large else 3}",
        f"train --game coinrun --steps 1 {rollout} --out {{out}}",
        f"algebra --task add --size {199 if large else 7} --steps 1000 --out {{out}}",
    ]
    return {f"bconv {line.split()[0]}": functools.partial(run, line) for line in lines}


def milliseconds(call: Callable[[], object]) -> str:
    start = time.perf_counter()
    call()
    return f"{(time.perf_counter() - start) * 1e3:,.1f}"


def rows(words: list[str]) -> Iterator[list[Any]]:
    for group in (spectra, models, mazes, studies, tables, commands):
        whole, small = not words or group.__name__ in words, group(large=False)
        if names := [name for name in small if whole or any(word in name for word in words)]:
            yield [f"**{group.__doc__}**", "", "", ""]
            large = group(large=True)
            for name in names:
                yield [f"`{name}`", *map(milliseconds, (small[name], small[name], large[name]))]


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| call | small, first, ms | small, again | large |\n|---|---:|---:|---:|")
    for row in rows(sys.argv[1:]):
        print(f"| {' | '.join(row)} |", flush=True)
