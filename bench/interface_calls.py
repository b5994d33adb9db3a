"""The calls that bench/interfaces.py times. Each group builds them for a small or a large input."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import nn

import bconv
from bconv import agents, algebra, evaluate, study
from bconv.envs import maze_engine, maze_paths, maze_text
from bconv.envs.games import Levels
from bconv.notebook import MazeWidget
from bconv.report import spectrum_plots
from bconv.report.attribution_plot import plot_attribution
from bconv.train.run import train
from examples.own_agent import Agent
from tests.nn import user_models

Calls = dict[str, Callable[[], object]]
BLOCK = "conv_seqs.1.res_block0"
TRAINED_ON = [Levels("maze")]
GYMNASIUM_ID = "minigrid:MiniGrid-DoorKey-5x5-v0"
FOLDER = Path(tempfile.mkdtemp())
_numbers = itertools.count()


def new_path() -> Path:
    return FOLDER / str(next(_numbers))


def inside(context: AbstractContextManager, call: Callable[[], object]) -> object:
    with torch.no_grad(), context:
        return call()


def spectra(large: bool) -> Calls:
    """5×5, 6→10 along 3 directions, on 2 images; or 96→160 along 40, on 16."""
    inputs, outputs, count, images = (96, 160, 40, 16) if large else (6, 10, 3, 2)
    layer, other = (bconv.BConv2D(inputs, outputs, 5, padding=2, bias=True) for _ in "ab")
    directions, x = torch.randn(count, outputs), torch.randn(images, inputs, 20, 20)
    s, t = (bconv.decompose(each, directions).detach() for each in (layer, other))
    channels, saved = bconv.decompose(layer).detach(), new_path()
    s.save(saved)
    edited, shown = bconv.keep_filters(layer, 4, s), s[:8].top(6)
    stencils = torch.randn(count, outputs, 3, 3)
    before, after = nn.Conv2d(3, inputs, 3), nn.Conv2d(outputs, count, 1)
    return {
        "decompose": lambda: bconv.decompose(layer, directions),
        "decompose, backward": lambda: (
            bconv.decompose(layer, directions).eigenvalues.sum().backward()
        ),
        "decompose, channels": lambda: bconv.decompose(layer),
        "decompose, top 4": lambda: bconv.decompose(layer, directions, top=4),
        "decompose, 3×3 directions, top 4": lambda: bconv.decompose(layer, stencils, top=4),
        "decompose, folded": lambda: bconv.decompose(layer, before=[before], after=[after]),
        "b_sym": lambda: bconv.b_sym(layer, directions),
        "Spectrum.activations": lambda: s.activations(x),
        "Spectrum.contributions": lambda: s.contributions(x),
        "Spectrum.reconstruct": lambda: s.reconstruct(x),
        "Spectrum.reconstruct, channels": lambda: channels.reconstruct(x),
        "Spectrum.by_variance": lambda: s.by_variance(x),
        "Spectrum.effective_rank": s.effective_rank,
        "Spectrum, in a notebook": s._repr_html_,
        "Spectrum.save": lambda: s.save(new_path()),
        "Spectrum.load": lambda: bconv.Spectrum.load(saved),
        "form_similarity": lambda: bconv.form_similarity(s, t),
        "form_similarity, pairwise": lambda: bconv.form_similarity(s, t, pairwise=True),
        "eigenvalue_similarity": lambda: bconv.eigenvalue_similarity(s, t, pairwise=True),
        "keep_filters": lambda: bconv.keep_filters(layer, 4, s),
        "keep_filters, channels": lambda: bconv.keep_filters(layer, 1),
        "keep_filters, with means": lambda: bconv.keep_filters(layer, 4, s, mean_on=x),
        "remove_filters": lambda: bconv.remove_filters(layer, 4, directions),
        "an edited layer": lambda: edited(x),
        "plot_spectrum": lambda: spectrum_plots.plot_spectrum(s).savefig(new_path()),
        "plot_filters": lambda: spectrum_plots.plot_filters(shown).savefig(new_path()),
        "plot_maps": lambda: spectrum_plots.plot_maps(shown, shown.contributions(x)[0]).savefig(
            new_path()
        ),
    }


def own_models(large: bool) -> Calls:
    """A StarNet without activations: 2 blocks of 8 channels on 2 images of 16×16; or 12 of 48
    on 32 of 48×48."""
    blocks, width, count, side = (12, 48, 32, 48) if large else (2, 8, 2, 16)
    stars = (user_models.StarBlock(width, act=nn.Identity) for _ in range(blocks))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    model = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), *stars, *head).eval()
    x, baseline = torch.rand(2, count, 3, side, side)
    found, fused = bconv.find_bilinear(model, x[:1]), bconv.fuse(model, verbose=False)
    first, *_, last = found
    spectra = {name: bconv.decompose(found[name]).detach() for name in (first, last)}
    edit, few = {first: bconv.keep_filters(found[first], 1)}, spectra[last][:4].top(1)

    def attribute() -> bconv.circuits.Attribution:
        return bconv.attribute(model, x, baseline, lambda logits: logits[:, 0] - logits[:, 1])

    def visualise(steps: int = 64) -> bconv.circuits.FilterImages:
        return bconv.visualise_filters(model, "2.f1", x, [0, 1, 2, 3], top=2, steps=steps)

    shares, images = attribute(), visualise(steps=1)
    filters = bconv.Part(first, filters=spectra[first])
    return {
        "the model itself, forward": lambda: inside(nullcontext(), lambda: model(x)),
        "the model itself, backward too": lambda: model(x).sum().backward(),
        "fuse": lambda: bconv.fuse(model, verbose=False),
        "the fused model, backward too": lambda: fused(x).sum().backward(),
        "find_bilinear": lambda: bconv.find_bilinear(model, x),
        "replace, and a forward pass": lambda: inside(found.replace(edit), lambda: model(x)),
        "attribute": attribute,
        "Attribution.filters": lambda: shares.filters(first, spectra[first]),
        "Attribution.edges": lambda: shares.edges(first, spectra[first], last, few),
        "Attribution.input_through": lambda: shares.input_through(last, few),
        "plot_attribution": lambda: plot_attribution(shares, spectra).savefig(new_path()),
        "patch a layer, and run": lambda: bconv.patch(model, x, "1")(baseline),
        "patch filters, and run": lambda: bconv.patch(model, x, filters)(baseline),
        "patch by means, and run": lambda: bconv.patch(model, x, "1", mean=True)(baseline),
        "visualise_filters": visualise,
        "plot_examples": lambda: spectrum_plots.plot_examples(images).savefig(new_path()),
        "layer_names": lambda: study.layer_names(model, x),
        "layer_input": lambda: study.layer_input(model, "2", x),
        "record": lambda: inside(study.record(model, "1", "2"), lambda: model(x)),
        "intervene": lambda: inside(study.intervene(model, "1", torch.neg), lambda: model(x)),
        "substitute": lambda: inside(study.substitute(model, "1", torch.neg), lambda: model(x)),
    }


def checkpoints(large: bool) -> Calls:
    """Agents 8 or 96 wide: a Bimpala, and one of plain modules."""
    width, (saved, exported, custom) = 96 if large else 8, (new_path() for _ in range(3))
    agent, plain = bconv.Bimpala(5, width), user_models.PaperBimpala(5, width)
    agents.save(agent, saved)
    agents.export(agent, exported)
    agents.save(plain, custom, custom=True)
    return {
        "save": lambda: agents.save(agent, new_path()),
        "save, custom": lambda: agents.save(plain, new_path(), custom=True),
        "export": lambda: agents.export(agent, new_path()),
        "load": lambda: bconv.load(saved),
        "load, state_dict": lambda: bconv.load(exported),
        "load, into": lambda: bconv.load(custom, into=plain),
    }


def own_agents(large: bool) -> Calls:
    """examples/own_agent.py on MiniGrid: 64 steps or 2 episodes; or 8,192 and 40."""
    envs, steps, episodes = (16, 8192, 40) if large else (2, 64, 2)
    agent = Agent((7, 7, 3), 7)
    agent(torch.zeros(1, 7, 7, 3))
    settings = {"envs": envs, "rollout": 32, "steps": steps, "minibatches": 2}
    policy = evaluate.Policy(agent)
    return {
        "train": lambda: train(new_path(), agent=agent, env=GYMNASIUM_ID, **settings),
        "evaluate_env": lambda: evaluate.evaluate_env(policy, GYMNASIUM_ID, episodes),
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
        "evaluate_mazes": lambda: evaluate.evaluate_mazes(policy, found[:played]),
        "played_frames": lambda: study.played_frames(policy, Levels("maze", 555, 999), played),
        "a Maze, in a notebook": found[-1]._repr_html_,
    }


def studies(large: bool) -> Calls:
    """40 mazes, of which 4 are played; or 1,000 and 100."""
    count, played = (1000, 100) if large else (40, 4)
    agent, source = bconv.load("maze"), study.MazeSource(TRAINED_ON, "easy")
    found = source.full_size(count, part=1)
    cheese = study.cheese_examples(found)
    frames, probe = torch.from_numpy(cheese.frames), study.fit_probe(agent, BLOCK, cheese)
    filters, few = study.probe_filters(agent, probe), found[:played]

    widget = MazeWidget(agent, found[0], BLOCK)

    def act() -> object:
        return agent(frames[:played])

    return {
        "MazeSource.full_size": lambda: source.full_size(count, part=2),
        "cheese_examples": lambda: study.cheese_examples(found, elsewhere=True),
        "mouse_examples": lambda: study.mouse_examples(found),
        "movement_examples": lambda: study.movement_examples(found),
        "maze_examples": lambda: study.maze_examples(found, top=lambda maze: maze.cheese[0] < 7),
        "activations": lambda: study.activations(agent, frames, BLOCK),
        "fit_probe": lambda: study.fit_probe(agent, BLOCK, cheese),
        "probe_layers": lambda: study.probe_layers(agent, cheese),
        "probe_filters": lambda: study.probe_filters(agent, probe),
        "score_pair": lambda: study.score_pair(agent, probe, cheese),
        "score_pairs": lambda: study.score_pairs(agent, [probe], cheese),
        "portray_pair": lambda: study.portray_pair(agent, probe, cheese),
        "action_spectra": lambda: study.action_spectra(agent),
        "split_decision": lambda: study.split_decision(agent, frames[0]),
        "ablated": lambda: inside(study.ablated(agent, "all-convs", 1), act),
        "steer": lambda: inside(study.steer(agent, filters, cheese.frames[-played:]), act),
        "ablate": lambda: study.ablate(agent, "last-conv", [1], few),
        "measure_steering": lambda: study.measure_steering(agent, filters, few, found[-played:]),
        "find_circuit": lambda: study.find_circuit(agent, few, found[-played:]),
        "MazeWidget": lambda: MazeWidget(agent, found[0], BLOCK),
        "MazeWidget, a new maze": lambda: setattr(widget, "maze", found[1]),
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
    """Start-up included. 3 levels, 32 training steps or addition modulo 7; or 600 levels (150
    for `ablate`), 4,608 steps or addition modulo 199. `--help` and `doctor` have one size."""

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
        f"sweep --agent examples.own_agent:Agent --env {GYMNASIUM_ID} --seeds 2 --steps 1 "
        f"{rollout} --out {{out}}",
        f"algebra --task add --size {199 if large else 7} --steps 1000 --out {{out}}",
    ]
    return {f"bconv {line.split()[0]}": functools.partial(run, line) for line in lines}


GROUPS = (spectra, own_models, checkpoints, own_agents, mazes, studies, tables, commands)
