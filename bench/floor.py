"""Is bconv ever slower? Times random small-filter layers, where a transform gains least.

python bench/floor.py [--layers 100] [--seed 0]

Each ratio is against the best eager form, and is the median of three runs in separate processes.
"""

import argparse
import functools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median

from tabulate import tabulate

from bconv.benchmark.cases import layer_case
from bconv.benchmark.layer_shape import LayerShape, log_uniform
from bconv.benchmark.plain import BCONV, BCONV_NCHW
from bconv.benchmark.timer import interleaved_seconds

RUNS, FLOOR = 3, 0.95
# Of one branch. Below the first, a call's own cost outweighs the layer's.
FEWEST_PRODUCTS, MOST_PRODUCTS, MOST_VALUES = 2e7, 1e9, 4e6
USUAL_CHANNELS = (3, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
# bconv's form, and whether its rivals may be channels-last.
CONTESTS = {
    "channels-last": (BCONV, True),
    "NCHW, against NCHW": (BCONV_NCHW, False),
    "NCHW, against either": (BCONV_NCHW, True),
}


def draw_layer(rng: random.Random, usual: bool) -> LayerShape:
    between = functools.partial(log_uniform, rng)

    # Drawn first, so that the limits on size favour none of them.
    kernel, stride = rng.choice([1, 3, 3, 5]), rng.choice([1, 1, 2])
    dtype, backward = rng.choice(["float32", "bfloat16"]), rng.random() < 0.75
    while True:
        if usual:
            inputs, outputs = rng.choices(USUAL_CHANNELS, k=2)
            batch, side = 2 ** rng.randint(0, 7), rng.choice([7, 8]) * 2 ** rng.randint(0, 4)
        else:
            inputs, outputs = between(1, 384), between(1, 384)
            batch, side = between(1, 128), between(7, 128)
        products = batch * inputs * outputs * (side * kernel / stride) ** 2
        values = batch * side**2 * (inputs + outputs / stride**2)
        if FEWEST_PRODUCTS < products < MOST_PRODUCTS and values < MOST_VALUES:
            sizes = (batch, inputs, outputs, side, side, kernel, stride)
            return LayerShape(*sizes, dtype=dtype, backward=backward)


def speed_ups(shape: LayerShape, check: bool) -> dict[str, float]:
    case = layer_case(shape)
    jobs = {each: case.job(each) for each in case.implementations if not each.compiled}
    for each in (BCONV, BCONV_NCHW) if check else ():
        jobs[each].check()
    times = interleaved_seconds({each.name: job.run for each, job in jobs.items()}, 0.3, 0.02)
    return {
        contest: min(
            median(a / b for a, b in zip(times[rival.name], times[ours.name], strict=True))
            for rival in jobs
            if rival.plain and (any_layout or not rival.channels_last)
        )
        for contest, (ours, any_layout) in CONTESTS.items()
    }


def one_run(shapes: list[LayerShape], check: bool) -> list[dict[str, float]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return list(process.map(speed_ups, shapes, [check] * len(shapes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=100, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, rows = random.Random(arguments.seed), []
    for kind in ("usual", "any"):
        shapes = [draw_layer(rng, kind == "usual") for _ in range(arguments.layers)]
        runs = [one_run(shapes, check=number == 0) for number in range(RUNS)]
        for contest in CONTESTS:
            ratios = [median(run[contest] for run in layer) for layer in zip(*runs, strict=True)]
            worst = min(ratios)
            slower = sum(ratio < FLOOR for ratio in ratios)
            mean, layer = geometric_mean(ratios), shapes[ratios.index(worst)]
            rows.append([kind, contest, f"{mean:.2f}×", slower, f"{worst:.2f}×", layer])
    headers = ["sizes", "layout", "geometric mean", f"under {FLOOR}×", "worst", "on"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
