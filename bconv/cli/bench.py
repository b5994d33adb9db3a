"""Compare time and peak memory with plain PyTorch's."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bconv.benchmark.layer_shape import DTYPES, LayerShape, draw_shapes
from bconv.benchmark.results import Results
from bconv.benchmark.setting import CPU, PRECISIONS, Setting

if TYPE_CHECKING:
    from bconv.benchmark.cases import Case

DEFAULT_CASES = ["conv32", "conv16", "conv8"]
NUMBERS = ("batch", "kernel", "stride", "dilation", "groups")
MOST_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"named cases, or all ({' '.join(DEFAULT_CASES)})")
    add("--random", type=int, default=0, metavar="N", help="also time N layers of random shapes")
    add("--seed", type=int, default=0, help="for --random (0)")
    add("--seconds", type=float, default=10, help="time to spend on a case (10)")
    add_setting_arguments(parser, "cpu")
    add("--show", type=Path, metavar="JSON", help="show saved results; run nothing")
    add("--chart", type=Path, metavar="IMAGE", help="also draw a chart")

    add = parser.add_argument_group(
        "your own layer", "Any of these adds it as a case."
    ).add_argument
    add("--channels", type=int, nargs="+", metavar="C", help="input [output] channels (32)")
    add("--size", type=int, nargs="+", metavar="S", help="the map's height [width] (32)")
    for name in NUMBERS:
        add(f"--{name}", type=int, help=f"({getattr(LayerShape, name)})")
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
    results = Results.load(arguments.show) if arguments.show else _measure(arguments)
    print(results.to_json() if arguments.json else speed_table(results))
    if arguments.chart:
        from bconv.report.speed_chart import draw_speed_chart

        draw_speed_chart(results, arguments.chart)
    if not arguments.show:
        _refuse_wrong_candidates(results)


def _refuse_wrong_candidates(results: Results) -> None:
    """Only once the others' times are out."""
    for case in results.cases:
        for failure in case.failures.values():
            if failure.startswith(ArithmeticError.__name__):
                raise ArithmeticError(f"in {case.name}, {failure.partition(': ')[2]}")


def _own_shape(arguments: argparse.Namespace) -> LayerShape | None:
    given = {name: getattr(arguments, name) for name in (*NUMBERS, "dtype", "backward")}
    pairs = {"channels": ("in_channels", "out_channels"), "size": ("height", "width")}
    for flag, (first, second) in pairs.items():
        values = getattr(arguments, flag) or [None]
        if len(values) > 2:
            raise ValueError(f"--{flag} takes one number or two; got {len(values)}")
        given |= {first: values[0], second: values[-1]}
    given = {name: value for name, value in given.items() if value is not None}
    return LayerShape(**given) if given else None


def _named_cases(setting: Setting) -> "dict[str, Case]":
    from bconv.benchmark.switches import runs_triton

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
    for name in set(names) - {"all", *named}:
        raise ValueError(f"unknown case {name!r}; choose 'all' or from {', '.join(named)}")
    return {**{name: named[name] for name in (named if "all" in names else names)}, **layers}


def _measure(arguments: argparse.Namespace) -> Results:
    # Before torch is loaded, so that a refusal is quick.
    if not 0 <= arguments.seconds <= MOST_SECONDS:
        raise ValueError(f"--seconds must be from 0 to {MOST_SECONDS:,}; got {arguments.seconds}")
    shapes = _shapes(arguments)

    from tqdm import tqdm

    from bconv.benchmark import hardware
    from bconv.benchmark.switches import choose_setting
    from bconv.benchmark.timer import measure

    setting = choose_setting(arguments.device, arguments.precision)
    cases, machine = _chosen_cases(arguments.cases, shapes, setting), hardware.describe(setting)
    progress = tqdm(cases.items(), "compiling, checking and timing", unit="case", leave=False)
    results = [measure(name, case, arguments.seconds, setting.on_gpu) for name, case in progress]
    return Results(machine, results)
