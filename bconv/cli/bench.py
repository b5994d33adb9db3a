"""Compare time and peak memory with plain PyTorch's."""

import argparse
import fnmatch
import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bconv.benchmark.layer_shape import DTYPES, GATES, LayerShape, draw_shapes
from bconv.benchmark.results import Results
from bconv.benchmark.runs import Runs
from bconv.benchmark.setting import CPU, PRECISIONS, Setting

if TYPE_CHECKING:
    from bconv.benchmark.cases import Case

DEFAULT_CASES = ["conv32", "conv16", "conv8"]
NUMBERS = ("batch", "kernel", "stride", "dilation", "groups")
MOST_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = f"names, patterns such as 'depthwise-*', or all ({' '.join(DEFAULT_CASES)})"
    add("cases", nargs="*", metavar="CASE", help=names)
    add("--random", type=int, default=0, metavar="N", help="also time N layers of random shapes")
    add("--seed", type=int, default=0, help="for --random (0)")
    add("--seconds", type=float, default=10, help="time to spend on a case (10)")
    add_setting_arguments(parser, "cpu")
    add("--graph", action="store_true", help="also time layers and networks under a CUDA graph")
    add("--forms", nargs="+", default=[], metavar="FORM", help="time only these, bconv and naive")
    add(
        "--show",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="show saved results, or the medians of several runs; run nothing",
    )
    add("--chart", type=Path, metavar="IMAGE", help="also draw a chart")

    add = parser.add_argument_group(
        "your own layer", "Any of these adds it as a case."
    ).add_argument
    add("--channels", type=int, nargs="+", metavar="C", help="input [output] channels (32)")
    add("--size", type=int, nargs="+", metavar="S", help="the map's height [width] (32)")
    for name in NUMBERS:
        add(f"--{name}", type=int, help=f"({getattr(LayerShape, name)})")
    add("--gate", choices=GATES, help="(none)")
    add("--dtype", choices=DTYPES, help="(float32)")
    add("--inference", dest="backward", action="store_false", default=None, help="no backward pass")


def add_setting_arguments(parser: argparse.ArgumentParser, device: str) -> None:
    parser.add_argument("--device", default=device, help=f"auto, cpu, cuda or cuda:N ({device})")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="bfloat16 is autocast (float32 on the CPU, tf32 on a GPU)",
    )


def run(arguments: argparse.Namespace) -> None:
    from bconv.report.speed_table import speed_table

    if arguments.chart and not find_spec("matplotlib"):
        raise RuntimeError("--chart needs matplotlib: pip install matplotlib")
    runs = Runs.load(arguments.show) if arguments.show else Runs([_measure(arguments)])
    print(_json(runs) if arguments.json else speed_table(runs))
    if arguments.chart:
        from bconv.report.speed_chart import draw_speed_chart

        draw_speed_chart(runs, arguments.chart)
    if not arguments.show:
        _refuse_wrong_candidates(runs.results[0])


def _json(runs: Runs) -> str:
    """All that one run found, or several runs' speed-ups."""
    if len(runs.results) == 1:
        return runs.results[0].to_json()
    speedups = {case.name: asdict(case.speedup()) for case in runs.cases}
    summary = {"hardware": runs.results[0].hardware, "runs": len(runs.results)}
    return json.dumps(summary | {"speedups": speedups}, indent=1)


def _refuse_wrong_candidates(results: Results) -> None:
    """Only once the others' times are out."""
    for case in results.cases:
        for failure in case.failures.values():
            if failure.startswith(ArithmeticError.__name__):
                raise ArithmeticError(f"in {case.name}, {failure.partition(': ')[2]}")


def _own_shape(arguments: argparse.Namespace) -> LayerShape | None:
    given = {name: getattr(arguments, name) for name in (*NUMBERS, "gate", "dtype", "backward")}
    pairs = {"channels": ("in_channels", "out_channels"), "size": ("height", "width")}
    for flag, (first, second) in pairs.items():
        values = getattr(arguments, flag) or [None]
        if len(values) > 2:
            raise ValueError(f"--{flag} takes one number or two; got {len(values)}")
        given |= {first: values[0], second: values[-1]}
    given = {name: value for name, value in given.items() if value is not None}
    return LayerShape(**given) if given else None


def _named_cases(setting: Setting) -> "dict[str, Case]":
    from bconv.benchmark.flags import runs_triton

    if setting.on_gpu or runs_triton(setting):
        from bconv.benchmark.gpu_catalogue import gpu_cases

        return gpu_cases(setting)
    from bconv.benchmark.catalogue import CASES

    # On the CPU, only a layer of the user's own takes another precision.
    return CASES if setting == CPU else {}


def _shapes(arguments: argparse.Namespace) -> dict[str, LayerShape]:
    drawn = draw_shapes(arguments.random, arguments.seed)
    shapes = {f"random{n}": shape for n, shape in enumerate(drawn, 1)}
    return shapes | {"yours": own} if (own := _own_shape(arguments)) else shapes


def _chosen_cases(
    names: list[str], shapes: dict[str, LayerShape], setting: Setting
) -> "dict[str, Case]":
    from bconv.benchmark.cases import check_memory, layer_case

    for shape in shapes.values():
        check_memory(shape, setting)
    named = _named_cases(setting)
    layers = {name: layer_case(shape, setting) for name, shape in shapes.items()}
    names = names or ([] if layers else DEFAULT_CASES)
    if names and not named:
        raise ValueError(
            f"the CPU's named cases are float32; for {setting.precision}, describe a layer, "
            "as in --size 32"
        )
    chosen: dict[str, Case] = {}
    for name in names:
        if not (matches := fnmatch.filter(named, "*" if name == "all" else name)):
            raise ValueError(f"unknown case {name!r}; choose 'all' or from {', '.join(named)}")
        chosen |= {match: named[match] for match in matches}
    return {**chosen, **layers}


def _check_forms(forms: list[str], cases: "dict[str, Case]") -> None:
    known = dict.fromkeys(each.name for case in cases.values() for each in case.implementations)
    for form in set(forms) - set(known):
        raise ValueError(f"--forms takes any of {', '.join(map(repr, known))}; got {form!r}")


def _measure(arguments: argparse.Namespace) -> Results:
    # Before torch is loaded, so that a refusal is quick.
    if not 0 <= arguments.seconds <= MOST_SECONDS:
        raise ValueError(f"--seconds must be from 0 to {MOST_SECONDS:,}; got {arguments.seconds}")
    shapes = _shapes(arguments)

    from tqdm import tqdm

    from bconv.benchmark import hardware
    from bconv.benchmark.cases import with_graphs
    from bconv.benchmark.flags import choose_setting, runs_triton
    from bconv.benchmark.timer import measure

    setting = choose_setting(arguments.device, arguments.precision)
    cases, machine = _chosen_cases(arguments.cases, shapes, setting), hardware.describe(setting)
    _check_forms(arguments.forms, cases)
    if arguments.graph:
        # The interpreter takes it, to rehearse a GPU's commands.
        if not (setting.on_gpu or runs_triton(setting)):
            raise ValueError("--graph needs a GPU; add --device cuda")
        cases = with_graphs(cases)
    progress = tqdm(cases.items(), "compiling, checking and timing", unit="case", leave=False)
    results = [
        measure(name, case, arguments.seconds, setting.on_gpu, arguments.forms)
        for name, case in progress
    ]
    return Results(machine, results)
