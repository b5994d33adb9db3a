"""Show the device and which kernels serve Bimpala on it, and check every backend's values."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from bconv.cli.bench import add_setting_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_arguments(parser, "auto")
    parser.add_argument("--only", choices=("choices", "checks"), help="leave out the other part")


def run(arguments: argparse.Namespace) -> None:
    from bconv.benchmark import hardware
    from bconv.benchmark.choices import bimpala_choices
    from bconv.benchmark.flags import choose_setting
    from bconv.benchmark.health import run_checks, unavailable_backends

    setting = choose_setting(arguments.device, arguments.precision)
    report: dict[str, Any] = {
        "hardware": {"device": setting.device, **hardware.describe(setting)},
        "unavailable": unavailable_backends(setting),
    }
    report["checks"] = [] if arguments.only == "choices" else [*map(asdict, run_checks(setting))]
    report["choices"] = (
        [] if arguments.only == "checks" else [*map(asdict, bimpala_choices(setting))]
    )
    print(json.dumps(report, indent=1, ensure_ascii=False) if arguments.json else _text(report))
    if failed := [check for check in report["checks"] if check["failure"]]:
        raise ArithmeticError(
            f"{len(failed)} of {len(report['checks'])} checks failed; "
            "BCONV_BACKEND=reference runs plain PyTorch instead of the kernels"
        )


def _text(report: dict[str, Any]) -> str:
    parts = [tabulate(report["hardware"].items(), tablefmt="plain", disable_numparse=True)]
    parts += [f"No {name} backend here: {why}." for name, why in report["unavailable"].items()]
    if report["choices"]:
        headers = ["Bimpala's layer", "batch", "work", "backend", "why"]
        parts.append(_table([*map(_choice_row, report["choices"])], headers))
    if report["checks"]:
        parts += _check_table(report["checks"])
    return "\n\n".join(parts)


def _choice_row(choice: dict[str, Any]) -> list[Any]:
    ranked = sorted(choice["seconds"].items(), key=lambda item: item[1])
    findings = [f"{name} {seconds * 1e3:.3f} ms" for name, seconds in ranked]
    findings += [f"not {name}: {why}" for name, why in choice["dropped"].items()]
    why = f"{choice['reason']} ({', '.join(findings)})" if findings else choice["reason"]
    return [choice["layer"], choice["batch"], choice["work"], choice["backend"], why]


def _check_table(checks: list[dict[str, Any]]) -> list[str]:
    rows: dict[str, dict[str, str]] = {}
    for check in checks:
        row = rows.setdefault(check["backend"], {"backend": check["backend"]})
        row[check["layer"]] = "FAILED" if check["failure"] else f"{check['error']:.1e}"
    failures = [f"{c['backend']}, {c['layer']}: {c['failure']}" for c in checks if c["failure"]]
    return [
        "Relative RMS error against float64, the largest of the output's and the gradients':",
        _table([*rows.values()], "keys"),
        *(failures or [f"All {len(checks)} checks passed."]),
    ]


def _table(rows: list[Any], headers: Any) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)
