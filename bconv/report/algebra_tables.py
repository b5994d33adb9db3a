"""The algebra study's measures, as means across seeds, and its verdicts."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product

from tabulate import tabulate

from bconv.algebra.plan import EQUAL_LOSS, KINDS, SIZES, AlgebraPlan
from bconv.algebra.study import AlgebraStudy, Row, TaskSummary
from bconv.algebra.training import ACCURACY
from bconv.report.page import Table, Verdict, verdict_lines
from bconv.stats import Estimate, difference_interval, mean_interval

_TOO_FEW = "That takes several seeds, of which four in five reach the stop."
RAW_LOGITS = (
    "These Fourier measures and ranks are of the raw logits, as release 0.2.0 measured them. They "
    "include what all logits share, which no prediction depends on. Run the study again."
)
DIAGONAL_SHARE = 0.9
# Each measure's title and format.
MEASURES = {
    "accuracy": ("validation accuracy", ".1%"),
    "loss": ("validation loss", ".2f"),
    "steps": ("training steps", ",.0f"),
    "entropy": ("Fourier entropy", ".2f"),
    "entropy_without_constant": ("… without the constant bin", ".2f"),
    "diagonal_share": ("… share on the diagonal", ".1%"),
    "log_entropy": ("Fourier entropy, by logarithm", ".2f"),
    "log_entropy_without_constant": ("… without the constant bin", ".2f"),
    "log_diagonal_share": ("… share on the diagonal", ".1%"),
    "rank90": ("rank at 90% of the energy", ".1f"),
    "rank99": ("rank at 99%", ".1f"),
    "column_entropy": ("column entropy of T", ".2f"),
    "horizon": ("largest k with Tᵏ always right", ".0f"),
}
# Of the bilinear, SwiGLU and ReLU model, from one seed.
PUBLISHED = {
    ("add", "entropy"): "4.33, 2.87, 0.37",
    ("mul", "rank90"): "about 25, about 50, about 50",
    ("cycle", "column_entropy"): "0.74, 1.09, 4.89",
    ("cycle", "horizon"): "about 80, about 50, 1",
}


class Summary:
    """One task's rows at one stop. Seeds that fell short count too."""

    def __init__(self, study: AlgebraStudy, task: TaskSummary, stop: str = ACCURACY) -> None:
        self.task, self.stop, self.plan = task, stop, study.plan
        accuracy = "at 99% accuracy" if task.truth.horizon is None else "once always right"
        self.when = accuracy if stop == ACCURACY else f"at a loss of {EQUAL_LOSS}"
        self.is_raw = not study.centred and task.truth.horizon is None
        self.rows: dict[str, list[Row]] = {
            model: [r for r in study.rows if (r.task, r.model, r.stop) == (task.name, model, stop)]
            for model in study.plan.models
        }

    def mean(self, model: str, measure: str, trained: bool = True) -> Estimate | None:
        """The mean across seeds, with its interval cut off at 0 and, for a share, at 1."""
        rows = (self.rows if trained else self.task.untrained).get(model, [])
        if not (known := [v for row in rows if (v := getattr(row, measure, None)) is not None]):
            return None
        return mean_interval(known).within(0, 1 if "%" in MEASURES[measure][1] else math.inf)

    def verdict(
        self, claim: str, holds: bool | None, measured: str, models: Iterable[str]
    ) -> Verdict:
        """Judged only from several seeds, of which four in five got to the stop."""
        shares = (statistics.fmean(row.reached for row in self.rows[model]) for model in models)
        if self.is_raw:
            return Verdict(claim, None, RAW_LOGITS, "measured on raw logits; run the study again")
        if self.plan.seeds == 1 or min(shares) < 0.8:
            return Verdict(claim, None, _TOO_FEW, "too few seeds reached the stop")
        return Verdict(claim, holds, f"{self.when.capitalize()}: {measured}.", measured)

    def table(self) -> Table:
        reached = [f"{sum(r.reached for r in own)} of {len(own)}" for own in self.rows.values()]
        lines = [["seeds that got there", "", *reached, "", ""]]
        if any(lost := [sum(row.loss is None for row in own) for own in self.rows.values()]):
            lines.append(["overflowed, so unmeasured", "", *map(str, lost), "", ""])
        for measure, (title, spec) in MEASURES.items():
            values = [getattr(self.task.truth, measure, None)]
            values += [self.mean(model, measure) for model in self.rows]
            if any(value is not None for value in values[1:]):
                cells = ("" if value is None else format(value, spec) for value in values)
                before = (self.mean(model, measure, trained=False) for model in self.rows)
                untrained = ", ".join(f"{mean.value:{spec}}" for mean in before if mean)
                lines.append([title, *cells, untrained, self._published(measure)])
        caption = f"{self.task.name}, size {self.task.size}, {self.when}."
        caption += f" {RAW_LOGITS}" * self.is_raw
        return Table(caption, ["", "truth", *self.rows, "untrained", "published"], lines)

    def ordering(self, claim: str, measure: str, *falling: Sequence[str]) -> list[Verdict]:
        """Holds if each group lies above the next, by the intervals of their differences."""
        means = {m: mean for group in falling for m in group if (mean := self.mean(m, measure))}
        if len(means) < sum(map(len, falling)):
            return []
        pairs = [pair for groups in pairwise(falling) for pair in product(*groups)]

        def falls(trained: bool) -> bool | None:
            estimates = ([self.mean(model, measure, trained) for model in pair] for pair in pairs)
            # Asked the other way round, so that a tie counts against the claim.
            rises = {a and b and difference_interval(b, a).at_least(0) for a, b in estimates}
            return False if True in rises else None if None in rises else True

        values = "; ".join(f"{model} {m:{MEASURES[measure][1]}}" for model, m in means.items())
        verdict = self.verdict(claim, falls(True), values, means)
        if verdict.holds and falls(False):
            return [replace(verdict, claim=f"{claim[:-1]}, but so it is before training.")]
        return [verdict]

    def _published(self, measure: str) -> str:
        usual = AlgebraPlan()
        sizes = self.plan.depth, self.plan.embedding, self.plan.hidden, self.task.size
        comparable = sizes == (1, usual.embedding, usual.hidden, SIZES.get(self.task.name))
        return PUBLISHED.get((self.task.name, measure), "") * comparable


def summaries(study: AlgebraStudy, task: TaskSummary) -> list[Summary]:
    stops = dict.fromkeys(row.stop for row in study.rows if row.task == task.name)
    return [Summary(study, task, stop) for stop in stops]


def task_verdicts(study: AlgebraStudy, task: TaskSummary) -> list[Verdict]:
    bilinear, swiglu, relu = ([kind] for kind in KINDS)
    first, verdicts = Summary(study, task), []
    if task.name == "add":
        claim = "On addition, Fourier entropy falls from bilinear to SwiGLU to ReLU"
        verdicts += first.ordering(f"{claim}.", "entropy", bilinear, swiglu, relu)
        verdicts += first.ordering(
            f"{claim} without the constant bin too.",
            "entropy_without_constant",
            bilinear,
            swiglu,
            relu,
        )
        verdicts += _on_the_diagonal(first, "diagonal_share", "addition")
    if task.name == "mul":
        claim = "On multiplication, the bilinear model has the lowest rank."
        verdicts += first.ordering(claim, "rank90", swiglu + relu, bilinear)
        verdicts += _on_the_diagonal(first, "log_diagonal_share", "multiplication, by logarithm")
    for each in summaries(study, task) if task.name == "cycle" else []:
        where = f"On the cycle, {each.when},"
        claim = f"{where} T blurs from bilinear to SwiGLU to ReLU."
        verdicts += each.ordering(claim, "column_entropy", relu, swiglu, bilinear)
        claim = f"{where} the bilinear model's Tᵏ stays right the longest."
        verdicts += each.ordering(claim, "horizon", bilinear, swiglu + relu)
    return verdicts


def _on_the_diagonal(summary: Summary, measure: str, task: str) -> list[Verdict]:
    if not (share := summary.mean("bilinear", measure)):
        return []
    claim = (
        f"On {task}, the bilinear model's power lies on the diagonal, as the true operator's does."
    )
    measured = f"{share:.1%}, against a threshold of {DIAGONAL_SHARE:.0%}"
    return [summary.verdict(claim, share.at_least(DIAGONAL_SHARE), measured, ["bilinear"])]


def algebra_text(study: AlgebraStudy) -> str:
    tables = [each.table() for task in study.tasks for each in summaries(study, task)]
    parts = [f"{t.caption}\n{tabulate(t.rows, t.headers, disable_numparse=True)}" for t in tables]
    verdicts = [verdict for task in study.tasks for verdict in task_verdicts(study, task)]
    return "\n\n".join([*parts, verdict_lines(verdicts)]).rstrip()
