"""Choosing among candidates, with stand-ins for kernels and for their times."""

import itertools
import json
import threading
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from bconv.ops import cache
from bconv.ops.dispatch import find
from bconv.ops.gpu import algorithms, frozen, selection, store, trials  # noqa: F401 (registers the work)
from bconv.ops.gpu.work import Work, random_like, work_of
from bconv.ops.plain import plain_plan
from bconv.ops.reference.call import Plan
from bconv.ops.reference.pool import PoolCall
from bconv.ops.reference.stem import StemCall

CPU = torch.device("cpu")
TIMES = {"first": 3.0, "quick": 2.0, "rogue": 1.0, "torch": 4.0}


class Doubling(NamedTuple):
    x: torch.Tensor

    def reference(self):
        return 2 * self.x

    def output_and_saved(self):
        return self.reference(), self.x

    def gradients(self, grad, saved, needs):
        return [2 * grad]

    def empty_output(self):
        return torch.empty_like(self.x)

    empty_saved = empty_output

    def saved_bytes(self):
        return 1


def double(tensors, out, saved):
    torch.mul(tensors[0], 2, out=out)
    if saved is not None:
        saved.copy_(tensors[0])


def double_back(tensors, grad, saved, outs):
    torch.mul(grad, 2, out=outs[0])


def one_wrong_element(tensors, out, saved):
    double(tensors, out, saved)
    out[-1, -1] += 0.01


def all_but_one_row(tensors, out, saved):
    double([tensors[0][1:]], out[1:], None)


def raising(error):
    def run(*arguments):
        raise error

    return run


class Race:
    """Three candidates that double a matrix. The rogue is the fastest."""

    def __init__(self, monkeypatch):
        self.runs = dict.fromkeys(["rogue", "first", "quick"], double)
        self.times, self.on_device, self.timed = dict(TIMES), {}, []
        self.backward, self.fields = {}, {}
        work_of.register(Doubling, self.work)
        monkeypatch.setattr(trials.Trials, "times", lambda _, name: self._time(name))

    def work(self, call, needs):
        plans = {n: Plan(run, self.backward.get(n, double_back)) for n, run in self.runs.items()}
        candidates = {name: lambda plan=plan: plan for name, plan in plans.items()}
        return Work("doubling", candidates, **self.fields)

    def _time(self, name):
        self.timed.append(name)
        return trials.Times(self.times[name], *self.on_device.get(name, (self.times[name],) * 2))

    def decide(self, rows=300, dtype=torch.float32, training=False):
        return selection.decide(Doubling(torch.zeros(rows, 400, dtype=dtype)), [training])

    def in_a_new_process(self, **options):
        cache.clear()
        self.timed.clear()
        return self.decide(**options)


@pytest.fixture
def race(monkeypatch, tmp_path):
    monkeypatch.setenv("BCONV_CACHE_DIR", str(tmp_path / "cache"))
    return Race(monkeypatch)


def test_a_slow_first_call_is_not_timed(monkeypatch):
    durations, now = itertools.chain([5.0], itertools.repeat(0.004)), [0.0]
    monkeypatch.setattr(trials.time, "perf_counter", lambda: now[-1])
    seconds = trials._best_seconds(
        lambda: now.append(now[-1] + next(durations)), torch.device("cpu")
    )
    assert seconds == pytest.approx(0.004)


@pytest.mark.parametrize("winner", TIMES)
def test_the_fastest_wins_and_is_timed_once(race, winner):
    race.times[winner] = 0.5
    assert race.decide().candidates[0] == race.decide().candidates[0] == winner
    assert sorted(race.timed) == sorted(TIMES)


def test_a_graph_gets_the_fastest_on_the_device(race, monkeypatch):
    race.times["torch"], race.on_device["first"] = 0.5, (0.1, 0.0)
    assert race.decide().candidates == ("torch", "first")
    call = Doubling(torch.zeros(300, 400))
    assert selection.prepare(call, [False]) is None
    with frozen.frozen_weights():
        assert selection.prepare(call, [False]).forward is double


def test_the_best_of_each_pass_are_also_tried_together(race):
    race.on_device = {
        "first": (0.1, 0.9),
        "quick": (0.9, 0.1),
        "rogue": (0.5, 0.5),
        "first+quick": (0.1, 0.1),
    }
    race.times["first+quick"] = 1.5
    race.backward["quick"] = lambda *arguments: double_back(*arguments)
    decision = race.decide(training=True)
    assert decision.candidates == ("rogue", "first+quick")
    assert decision.plans[1] == Plan(double, race.backward["quick"])
    assert race.in_a_new_process(training=True).candidates == decision.candidates


def test_a_wrong_gradient_drops_a_candidate(race):
    race.backward["rogue"] = lambda tensors, grad, saved, outs: outs[0].copy_(grad)
    with pytest.warns(UserWarning, match="its rogue kernel for doubling: its values differ"):
        assert race.decide(training=True).candidates[0] == "quick"


def test_a_long_first_call_says_what_it_is_doing(race, monkeypatch, caplog):
    race.decide()
    assert not caplog.messages
    said, announce = threading.Event(), selection._announce
    monkeypatch.setattr(selection, "_announce", lambda *each: (announce(*each), said.set()))
    monkeypatch.setattr(selection, "QUIET_SECONDS", 0)
    race.fields["compile"] = lambda names: said.wait(60)
    race.decide(rows=7)
    assert "timing its doubling kernels for an input of shape [7, 400]" in caplog.text


@pytest.mark.parametrize(
    ("rogue", "reason"),
    [
        (one_wrong_element, "values differ"),
        (all_but_one_row, "values differ"),
        (lambda tensors, out, saved: out.fill_(torch.inf), "values differ"),
        (raising(SyntaxError("line 1\nno such instruction")), "SyntaxError: no such instruction"),
    ],
)
def test_a_wrong_or_broken_candidate_is_dropped_with_a_warning(
    race, triton, monkeypatch, rogue, reason
):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "fastest")
    race.runs["rogue"] = rogue
    x = torch.zeros(300, 400, device="cpu")
    with pytest.warns(UserWarning, match=f"its rogue kernel for doubling: .*{reason}"):
        assert not find(Doubling, (x,), ())(x).any()
    assert race.decide().candidates[0] == "quick"
    assert [*race.decide().dropped] == ["rogue"]
    assert "rogue" not in race.timed


@pytest.mark.filterwarnings("error")
def test_lack_of_memory_is_no_fault(race):
    race.runs["rogue"] = raising(torch.OutOfMemoryError())
    assert race.decide().candidates[0] == "quick"
    race.fields["sample"] = raising(torch.OutOfMemoryError())
    assert race.in_a_new_process().candidates[0] == "torch"


def test_a_candidate_that_breaks_the_device_is_never_run_again(race, monkeypatch):
    def crash(*arguments):
        monkeypatch.setattr(
            trials, "synchronize", lambda device: raising(RuntimeError())(None, None)
        )
        raise RuntimeError("an illegal memory access was encountered")

    race.runs["rogue"], wait = crash, trials.synchronize
    with pytest.raises(RuntimeError, match=r"rogue kernel for doubling faulted.*Run the program"):
        race.decide()
    monkeypatch.setattr(trials, "synchronize", wait)
    assert race.in_a_new_process(rows=7).candidates[0] == "quick"


def test_times_are_remembered_for_similar_batches_only(race):
    race.decide()
    race.times["first"] = 0.5
    assert race.in_a_new_process().candidates[0] == race.decide(rows=299).candidates[0] == "rogue"
    assert not race.timed
    assert race.decide(dtype=torch.float16).candidates[0] == "first"


@pytest.mark.parametrize(
    ("rows", "timed"), [(100, ["rogue-2", "torch"]), (9, ["rogue-2", "torch", "quick", "rogue-1"])]
)
def test_another_size_times_only_the_likely_winners(race, rows, timed):
    race.times = {"rogue-1": 2.0, "rogue-2": 1.0, "rogue-3": 3.0, "quick": 4.0, "torch": 5.0}
    race.runs = dict.fromkeys([*race.times][:-1], double)
    race.decide()
    race.times["torch"] = 0.5
    assert race.in_a_new_process(rows=rows).candidates[0] == "torch"
    assert race.timed == timed


def test_another_device_or_version_has_its_own_file(race, monkeypatch):
    race.decide()
    saved = json.loads(store.path_for(CPU).read_text())
    assert saved["torch"] == torch.__version__
    assert [*saved["seconds"].values()] == [{"9 9": {name: [t, t, t] for name, t in TIMES.items()}}]
    monkeypatch.setattr(store, "identity", lambda device: {"gpu": "another"})
    race.times["first"] = 0.5
    assert race.in_a_new_process().candidates[0] == "first"
    assert len([*store.path_for(CPU).parent.glob("*.json")]) == 2


@pytest.mark.filterwarnings("ignore:bconv does without")
def test_a_remembered_winner_is_checked_again_and_a_recovered_one_comes_back(race):
    race.decide()
    race.runs["rogue"] = one_wrong_element
    assert race.in_a_new_process().candidates[0] == "quick"
    assert race.in_a_new_process().candidates[0] == "quick"
    assert not race.timed
    race.runs["rogue"] = double
    assert race.in_a_new_process().candidates[0] == "rogue"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\x00",
        lambda text: b"[" * 100_000,
        lambda text: b"[]",
        lambda text: text.replace(b'"version": 2', b'"version": 3'),
        lambda text: text.replace(b"1.0,", b"null,"),
        lambda text: text.replace(b'"9 9"', b'"gone"'),
    ],
    ids=["cut off", "binary", "deep", "list", "newer", "no number", "unknown size"],
)
def test_a_damaged_file_is_measured_anew_and_replaced(race, damage):
    race.decide()
    path = store.path_for(CPU)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    race.times["first"] = 0.5
    assert race.in_a_new_process().candidates[0] == "first"
    assert race.in_a_new_process().candidates[0] == "first"
    assert not race.timed


def test_a_cache_that_cannot_be_written_does_no_harm(race, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert race.decide().candidates[0] == race.in_a_new_process().candidates[0] == "rogue"


def test_writers_lose_none_of_each_others_times(race, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_SECONDS", -1)
    entry = {"9 9": {"torch": [1.0, 1.0, 0.0]}}
    writers = [threading.Thread(target=store.save, args=(CPU, key, entry)) for key in "abcd"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [store.load(CPU, key) for key in "abcd"] == [entry] * 4


@pytest.mark.filterwarnings("ignore:bconv does without")
@pytest.mark.parametrize(
    "switch", ["torch.backends.cudnn.deterministic", "bconv.internals.is_deterministic"]
)
def test_deterministic_mode_takes_the_first_that_agrees(race, monkeypatch, switch):
    race.runs["rogue"] = one_wrong_element
    assert race.decide().candidates[0] == "quick"
    race.timed.clear()
    monkeypatch.setattr(switch, True if "cudnn" in switch else lambda: True)
    assert race.decide().candidates[0] == "first"
    assert not race.timed


def test_a_capture_starts_no_trial(race, monkeypatch):
    race.decide()
    race.runs = dict.fromkeys(race.runs, raising(KeyboardInterrupt()))
    with monkeypatch.context() as patch:
        patch.setattr(selection, "is_capturing", lambda device: True)
        assert race.decide().candidates[0] == "rogue"
        assert race.decide(rows=5).candidates[0] == "torch"
    race.runs = {"quick": double}
    assert race.decide(rows=5).candidates[0] == "quick"


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [
        ("direct", "direct-128"),
        ("direct-64", "direct-64"),
        ("stacked", "stacked"),
        ("spectral", "direct-128"),
        ("triton", "direct-128"),
        ("torch", "torch"),
    ],
)
def test_a_named_candidate_is_neither_checked_nor_timed(race, monkeypatch, asked, chosen):
    race.runs = dict.fromkeys(["stacked", "direct-128", "direct-64"], one_wrong_element)
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", asked)
    assert race.decide().candidates[0] == chosen
    assert not race.timed


def test_an_unknown_name_is_refused(race, monkeypatch):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "best")
    with pytest.raises(ValueError, match=r"BCONV_GPU_CANDIDATE must be one of fastest, .*'best'"):
        race.decide()


def test_samples_have_the_layout_that_a_kernel_is_compiled_for():
    for tensor in torch.zeros(4, 9)[:, 1::2].T, torch.zeros(3).expand(5, 3):
        sample = random_like(tensor, torch.Generator())
        assert (sample.shape, sample.stride()) == (tensor.shape, tensor.stride())
        assert sample.data_ptr() % 16 == tensor.data_ptr() % 16
        assert sample.all()


def trial_fault(call, change):
    """Of a candidate that is plain PyTorch at the call's precision, with its argmax changed."""
    needs, plain = [t.is_floating_point() for t in call if torch.is_tensor(t)], plain_plan(call)

    def forward(tensors, out, argmax):
        plain.forward(tensors, out, argmax)
        argmax.copy_(change(call._make([*tensors, *call[len(tensors) :]]), argmax))

    work = replace(
        work_of(call, needs), candidates={"rogue": lambda: Plan(forward, plain.backward)}
    )
    trial = trials.Trials(work, call, needs, eager=True)
    trial.passes("rogue")
    return trial.failures["rogue"]


def stem_call(dtype, window=(7, 2, 3)):
    weight, bias = torch.empty(8, 3, 7, 7, dtype=dtype), torch.empty(8, dtype=dtype)
    return StemCall(torch.empty(2, 36, 41, 3, dtype=torch.uint8), weight, bias, *window)


def one_loser(call, argmax):
    maps = call.convolved() if isinstance(call, StemCall) else call.x
    argmax[1, 2, 3, 4] = call.window().pool_with_argmax(-maps)[1][1, 2, 3, 4]
    return argmax


def one_in_the_padding(call, argmax):
    argmax[0, 0, 0, 0] = 255
    return argmax


def one_past_the_window(call, argmax):
    argmax[0, 0, 0, 0] = 4
    return argmax


@pytest.mark.parametrize("window", [(7, 2, 3), (2, 3, 0), (16, 5, 8)], ids=str)
@pytest.mark.parametrize("dtype", trials.LIMITS, ids=str)
def test_a_stems_near_ties_may_go_either_way(dtype, window):
    assert trial_fault(stem_call(dtype, window), lambda call, argmax: argmax) is None


@pytest.mark.filterwarnings("ignore:bconv does without")
@pytest.mark.parametrize("change", [one_loser, one_in_the_padding, one_past_the_window])
@pytest.mark.parametrize("dtype", trials.LIMITS, ids=str)
def test_one_position_that_holds_no_maximum_is_refused(dtype, change):
    assert "values differ" in trial_fault(stem_call(dtype), change)
    call = PoolCall(torch.empty(2, 3, 12, 12, dtype=dtype), 7, 2, 3)
    assert "positions differ" in trial_fault(call, change)
