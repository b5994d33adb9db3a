"""The study's report. Every sentence with a figure in it is computed from the results."""

from bconv.report import study_figures as figures
from bconv.report.ablation_table import HEADERS, ablation_caption, ablation_rows
from bconv.report.learning_curves import plot_learning_curves
from bconv.report.page import Picture, Section, Table, VerdictTable, write_page
from bconv.report.study_circuit import circuit_section
from bconv.report.study_verdicts import study_verdicts
from bconv.storage import FilePath
from bconv.study.ablation import MAZES_PER_BLOCK, MEAN_FRAMES, Ablation
from bconv.study.actions import Decision
from bconv.study.concepts import CHEESE, CHEESE_PLACE
from bconv.study.curves import Curves
from bconv.study.pairs import DETECTOR_AUC, PATCH_SIDE, RANDOM_PAIRS, PairPortrait, PairScores
from bconv.study.protocol import Study
from bconv.study.steering import GAINS, STEP_LIMIT, Steering
from bconv.study.study_plan import PROTOCOL, SHIPPED_CURVES

_METHODS = {"ppo": "PPO", "imitate": "imitation"}
_PAPERS_FIGURES = {"actions": 8, "last-conv": 9, "all-convs": 10}
_EARLIER = Section(
    "An earlier protocol",
    [
        "Release 0.2.0 measured this study. It took logits and channels as they stood, and set "
        "removed filters to zero, so an agent with the same policy could give other figures. For "
        "verdicts, run bconv study again."
    ],
)


def write_study_page(path: FilePath, name: str, study: Study, curves: Curves | None = None) -> None:
    """Writes a study as one self-contained HTML page, as `bconv study` does.

    A study of an earlier protocol gets its figures and tables, but no verdicts.

    Args:
        path: the file to write.
        name: what the title calls the agent.
        study: from `run_study` or `Study.load`.
        curves: a sweep's learning curves; by default, those that come with bconv.

    Example:
        >>> from bconv import study
        >>> from bconv.agents import Checkpoint
        >>> from bconv.nn import Stem
        >>> from bconv.report.study_page import write_study_page
        >>> tiny = Checkpoint(nn.Sequential(Stem(3, 1, 3, (16, 16, 0))))
        >>> found = study.run_study(tiny, "study", study.StudyPlan(probe_mazes=40, layer="0"))
        >>> write_study_page("report.html", "tiny", found)
    """
    curves = curves or Curves.load(SHIPPED_CURVES)
    current = study.subject.protocol == PROTOCOL
    sections = [*(_findings(study) if current else [_EARLIER]), _probes(study)]
    if study.portrait:
        sections.append(_eigenfilters(study, study.portrait))
    if study.decision:
        sections.append(_actions(study.decision, current))
    if study.steering:
        sections += [_ablations(study, current), steering_section(study.steering)]
    if study.circuit:
        sections.append(circuit_section(study.circuit))
    write_page(path, f"Inside the Maze agent “{name}”", [*sections, _learning(curves)])


def _findings(study: Study) -> list[Section]:
    subject, plan = study.subject, study.subject.plan
    training = ", then ".join(
        f"{n:,} steps of {_METHODS.get(method, method)}" for method, n in subject.training
    )
    assumed = "of unrecorded training, taken to be on levels 0 to 99,999"
    others = "The agent has no BConv2D without a gate, so only the probes apply."
    if study.steering:
        actions = "; the logits are not linear in an FCBilinear, so the actions have no spectra"
        if seeds := study.actions_on_seeds:
            actions = f"; the verdict on the actions rests on {seeds.levels:,} unseen seeds"
        others = (
            f"Ablations play {plan.levels:,} unseen {plan.held_out}{actions}. Steering and the "
            "circuit have two more sets, to choose on and to measure on."
        )
    verdicts = study_verdicts(study)
    caption = (
        "Brackets are 95% intervals across mazes, for this one agent. A claim is inconclusive if "
        "the interval spans its threshold."
    )
    evidence = Section(
        "Evidence",
        [
            f"The agent is a {subject.architecture} for {subject.mode} mazes, "
            f"{f'trained by {training}' if training else assumed}. The claims "
            "are those of “Bilinear Convolution Decomposition for Causal RL "
            "Interpretability” (arXiv 2412.00944), which studied another agent, trained by PPO "
            "alone. The probe against cheese elsewhere, the removal of the probe's filters, "
            "steering with more than a pair and the circuit are additions.",
            f"Probes use {plan.probe_mazes:,} full-size mazes. {others} Logits are centred, and "
            "channels are measured in units that make the stem's filters and the dense layer's "
            "rows 1 long, so that rescaling the weights without changing the policy changes no "
            "finding.",
            *verdicts,
        ],
    )
    return [Section("Findings", [VerdictTable(caption, verdicts)]), evidence]


def _probes(study: Study) -> Section:
    rows, plan = study.probing.probes.rows, study.subject.plan
    elsewhere = {row.layer: row for row in rows if row.concept == CHEESE_PLACE}
    table = [
        [
            figures.short_name(row.layer),
            "99–100%" if figures.is_block(row.layer) else "2.73%" * (row.layer == figures.VALUE),
            *(
                cell
                for r in (row, elsewhere[row.layer])
                for cell in (f"{r.f1:.1%}", f"{r.shuffled.value:.1%}", f"{r.untrained.value:.1%}")
            ),
        ]
        for row in rows
        if row.concept == CHEESE
    ]
    controls = ("shuffled labels", "untrained network")
    return Section(
        "Probes",
        [
            "Each probe is a logistic regression on one layer's whole output. “Here” is row "
            f"{plan.cell[0]}, column {plan.cell[1]}, from the top left. Mazes with the same walls "
            f"stay together: 60% are fitted on, 15% serve choices, and the {rows[0].f1.count:,} "
            "others give the scores. The cheese and mouse sets are balanced, so guessing has an "
            "F1 near 50%; the next move's F1 is the mean of four classes. "
            "Intervals are a bootstrap over mazes, never narrower than Wilson's for the frames.",
            Table(
                "F1 of the cheese probes (the paper's Table 1).",
                ["layer", "published", "against none", *controls, "against elsewhere", *controls],
                table,
            ),
            Picture(
                "Every concept on every layer, beside both controls.", figures.probe_figure(rows)
            ),
        ],
    )


def _eigenfilters(study: Study, portrait: PairPortrait) -> Section:
    layer = figures.short_name(portrait.score.layer)
    return Section(
        "Eigenfilters",
        [
            f"The probe for “{CHEESE}” on {layer} is split by an SVD into directions among the "
            "channels and patterns over the map, and the layer is decomposed along each direction. "
            "The filters' contributions, the skip term and the bias add up to the probe's score, "
            f"to {portrait.reconstruction_error:.0e} of their size. Biases are part of the "
            "filters.",
            Picture(
                "The top pair's activations on a test maze with cheese and without, "
                "and the pair's joint output (the paper's Fig. 3). The bottom row has colour "
                "scales of its own.",
                figures.pair_figure(portrait),
            ),
            Picture(
                f"The {PATCH_SIDE}×{PATCH_SIDE} pixels around each filter's strongest responses, "
                "one for each test maze. White lies outside the frame.",
                figures.patch_figure(portrait),
            ),
            Picture(
                "The probe's singular values (the paper's Fig. 5).",
                figures.singular_value_figure(portrait),
            ),
            Picture(
                "The layer's spectrum along the probe, beside that of the channel with "
                "the most weight in that direction (the paper's Fig. 6). A channel never has more "
                "than two eigenvalues.",
                figures.direction_figure(portrait),
            ),
            pair_table(study.probing.pairs),
        ],
    )


def pair_table(scores: PairScores) -> Table:
    rows = [
        [
            row.concept,
            figures.short_name(row.layer),
            f"{row.auc:.2f}",
            f"{row.random_auc:.2f}",
            {True: "yes", False: "no", None: "inconclusive"}[row.auc.at_least(DETECTOR_AUC)],
        ]
        for row in scores.rows
    ]
    return Table(
        "Is there a detecting pair? Each concept's layer was chosen on the selection examples. "
        "The AUC is that of the pair's share of the probe's score on the test examples, and a "
        f"detector's interval lies above {DETECTOR_AUC}. The control is the median of "
        f"{RANDOM_PAIRS} random pairs.",
        ["concept", "layer", "AUC", "random pairs", "detector"],
        rows,
    )


def _actions(decision: Decision, is_centred: bool) -> Section:
    logit = "centred logit" if is_centred else "logit"
    meaning = ": the logit less the mean of all, which softmax ignores" * is_centred
    return Section(
        "Actions",
        [
            Picture(
                f"The dense layer's spectrum along each {logit}{meaning} (the paper's Fig. 7).",
                figures.action_figure(decision),
            ),
            Picture(
                "One decision, split into its largest eigenvector contributions. With the bias "
                f"they add up to the {logit}s, to {decision.reconstruction_error:.0e} of their "
                "size.",
                figures.decision_figure(decision, logit),
            ),
        ],
    )


def ablation_blocks(ablation: Ablation) -> list[Picture | Table]:
    caption = ablation_caption(ablation)
    if number := _PAPERS_FIGURES.get(ablation.target):
        caption += f" Compare the paper's Fig. {number}."
    return [
        Picture(caption, figures.ablation_figure(ablation)),
        Table("The same in numbers.", HEADERS, ablation_rows(ablation)),
    ]


def _ablations(study: Study, keeps_means: bool) -> Section:
    removal = (
        f" A removed filter is replaced by its mean at each place, over {MEAN_FRAMES} frames with "
        "the mouse and the cheese at random cells. Its control has the same size in every frame "
        "and at every place."
    )
    ablations = list(study.ablations.values())
    if study.actions_on_seeds and study.actions_on_seeds not in ablations:
        ablations.insert(0, study.actions_on_seeds)
    return Section(
        "Ablations",
        [
            "k always counts filters, by falling |λ|, or for the probe by falling |s·λ|. Every "
            "condition plays the same mazes with the same random numbers. Skip paths and the "
            "logits' biases always stay. A channel has two eigenfilters, so keeping k = 2 in "
            "each is the intact agent: an identity, not a finding.",
            "Keeping truncates the layer, as the paper does." + removal * keeps_means,
            *(block for ablation in ablations for block in ablation_blocks(ablation)),
        ],
    )


def steering_section(steering: Steering) -> Section:
    shown = steering.rows[steering.shown_row]
    rows = [["none", "", f"{steering.unedited:.1%}", ""]]
    rows += [
        [f"{r.filters} filters", f"{r.gain:g}", f"{r.steered:.1%}", f"{r.random:.1%}"]
        for r in steering.rows
    ]
    rows.append(["the cheese shown at the goal", "", f"{steering.moved_cheese:.1%}", ""])
    return Section(
        "Steering",
        [
            f"The cheese probe's filters in {figures.short_name(steering.layer)} get the "
            "activations that they would have with the cheese at a goal on another branch. The "
            f"change is scaled by a gain from {GAINS[0]:g} to {GAINS[-1]:g}, chosen on "
            f"{steering.selection_mazes} other mazes. The random edit has the same size at every "
            "place, in a random direction among the channels.",
            Picture(
                f"Steering with {shown.filters} filters at gain {shown.gain:g}. The dot is the "
                "start, the star the goal, and the yellow cell the cheese. This is the first test "
                "maze in which steering alone reaches the goal, if any does; the table says how "
                "often that happens.",
                figures.steering_figure(steering),
            ),
            Table(
                f"The share of {steering.unedited.count:,} mazes in which the mouse reaches the "
                f"goal within {STEP_LIMIT} steps, and before the cheese. "
                f"A new random direction is drawn for each {MAZES_PER_BLOCK} mazes, and logits "
                "that overflow count as a miss.",
                ["edit", "gain", "reached", "under a random edit"],
                rows,
            ),
        ],
    )


def _learning(curves: Curves) -> Section:
    settings = curves.settings
    return Section(
        "Learning curves",
        [
            "The paper reports that Bimpala learns as well as its ReLU baseline, on 100,000 "
            "levels of four games. These curves come from a separate sweep, not from the agent "
            f"above: {_METHODS.get(settings['method'])} on {settings['levels']:,} levels. To show "
            "another sweep's, pass --curves.",
            Picture("Learning curves (compare the paper's Fig. 4).", plot_learning_curves(curves)),
        ],
    )
