"""Train bilinear, SwiGLU and ReLU MLPs on algebraic tasks, and write one HTML report."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

from bconv.algebra.plan import KINDS, LIMITS, SIZES, WEIGHT_DECAY, AlgebraPlan
from bconv.cli.common import new_folder, require_lab

_COUNTS = {
    "seeds": "runs of each model, with seeds 0 to N − 1",
    "depth": "hidden layers of a model that names one kind",
    "embedding": "the embeddings' width",
    "hidden": "the hidden layers' width",
    "batch": "pairs in each step",
    "steps": "the budget of each run",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", nargs="+", choices=SIZES, help="(all, unless --table is given)")
    add("--table", type=Path, metavar="CSV", help="your own operation: row a, column b holds a∘b")
    add(
        "--size", "--p", type=int, metavar="N", help="the modulus (97), or the cycle's length (400)"
    )
    meaning = f"kinds, or stacks such as bilinear+relu ({' '.join(KINDS)})"
    add("--models", nargs="+", metavar="MODEL", help=meaning)
    for name, meaning in _COUNTS.items():
        text = f"{meaning}, up to {LIMITS[name]:,} ({getattr(AlgebraPlan, name)})"
        add(f"--{name}", type=int, metavar="N", help=text)
    add("--learning-rate", type=float, metavar="X", help=f"({AlgebraPlan.learning_rate})")
    add("--weight-decay", type=float, metavar="X", help=f"({WEIGHT_DECAY:g}; for the cycle 0)")
    add("--out", type=Path, help="a folder for the results and the report (runs/algebra-TIME)")
    # Otherwise --seed 3 would pass for --seeds 3.
    parser.allow_abbrev = False


def run(arguments: argparse.Namespace) -> None:
    given = {field.name: getattr(arguments, field.name) for field in fields(AlgebraPlan)}
    plan = AlgebraPlan(**{name: value for name, value in given.items() if value is not None})
    out = arguments.out or new_folder("algebra")
    numbers, page = out / "algebra.json", out / "report.html"
    if numbers.exists() or page.exists():
        raise FileExistsError(f"{out} already holds a study; choose another folder")
    require_lab()

    from bconv.algebra import load_table, make_task, run_algebra
    from bconv.report.algebra_page import write_algebra_page
    from bconv.report.algebra_tables import algebra_text

    names = dict.fromkeys(arguments.task or ([] if arguments.table else SIZES))
    if arguments.size is not None and not names:
        raise ValueError("--size needs --task; a table has a size of its own")
    tasks = [make_task(name, arguments.size) for name in names]
    tasks += [load_table(arguments.table)] if arguments.table else []
    out.mkdir(parents=True, exist_ok=True)
    study = run_algebra(tasks, plan, progress=sys.stderr.isatty())
    study.save(numbers)
    write_algebra_page(page, study)
    print(study.to_json() if arguments.json else algebra_text(study))
    print(f"The report is {page}", file=sys.stderr if arguments.json else sys.stdout)
