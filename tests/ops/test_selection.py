"""Choosing among candidates, with stand-ins for kernels and for their times."""

import itertools
import json
import threading

import pytest
import torch

from bconv.ops.gpu import pool, selection, stem, store, trials
from bconv.ops.gpu.work import Work, random_arguments, random_like
from bconv.ops.pool import PoolCall
from bconv.ops.stem import StemCall

CPU = torch.device("cpu")
TIMES = {"first": 3.0, "quick": 2.0, "rogue": 1.0, "torch": 4.0}


def double(inputs, outs):
    torch.mul(inputs[0], 2, out=outs[0])


def one_wrong_element(inputs, outs):
    double(inputs, outs)
    outs[0][-1, -1] += 0.01


def all_but_one_row(inputs, outs):
    double([inputs[0][1:]], [outs[0][1:]])


def raising(error):
    def run(inputs, outs):
        raise error

    return run


class Race:
    """Three candidates that double a matrix. The rogue is the fastest."""

    def __init__(self, monkeypatch):
        self.runs = dict.fromkeys(["rogue", "first", "quick"], double)
        self.times, self.timed = dict(TIMES), []
        self.work = Work("doubling", lambda inputs: self.runs, double, random_arguments)
        monkeypatch.setattr(trials.Trials, "seconds", lambda _, name: self._time(name))

    def _time(self, name):
        self.timed.append(name)
        return self.times[name]

    def decide(self, rows=300, dtype=torch.float32):
        x = torch.zeros(rows, 400, dtype=dtype)
        return selection.choose(self.work, [x], [torch.empty_like(x)])[0]

    def in_a_new_process(self, **options):
        selection.forget()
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
    assert race.decide().candidate == race.decide().candidate == winner
    assert sorted(race.timed) == sorted(TIMES)
    assert selection.earlier_decision(race.work, [torch.ones(300, 400)], [True]) == race.decide()


@pytest.mark.parametrize(
    ("rogue", "reason"),
    [
        (one_wrong_element, "values differ"),
        (all_but_one_row, "values differ"),
        (lambda inputs, outs: outs[0].fill_(torch.inf), "values differ"),
        (raising(SyntaxError("line 1\nno such instruction")), "SyntaxError: no such instruction"),
    ],
)
def test_a_wrong_or_broken_candidate_is_dropped_with_a_warning(race, rogue, reason):
    race.runs["rogue"] = rogue
    x, out = torch.zeros(300, 400), torch.empty(300, 400)
    with pytest.warns(UserWarning, match=f"its rogue kernel for doubling: .*{reason}"):
        selection.perform(race.work, [x], [out])
    assert not out.any()
    assert race.decide().candidate == "quick"
    assert [*race.decide().dropped] == ["rogue"]
    assert "rogue" not in race.timed


@pytest.mark.filterwarnings("error")
def test_lack_of_memory_is_no_fault(race):
    race.runs["rogue"] = raising(torch.OutOfMemoryError())
    assert race.decide().candidate == "quick"
    race.work = Work("huge", lambda inputs: race.runs, double, raising(torch.OutOfMemoryError()))
    assert race.decide().candidate == "torch"


def test_a_candidate_that_breaks_the_device_is_never_run_again(race, monkeypatch):
    def crash(inputs, outs):
        monkeypatch.setattr(trials, "wait", lambda device: raising(RuntimeError())(None, None))
        raise RuntimeError("an illegal memory access was encountered")

    race.runs["rogue"], wait = crash, trials.wait
    with pytest.raises(RuntimeError, match=r"rogue kernel for doubling faulted.*Run the program"):
        race.decide()
    monkeypatch.setattr(trials, "wait", wait)
    assert race.in_a_new_process(rows=7).candidate == "quick"


def test_times_are_remembered_for_similar_batches_only(race):
    race.decide()
    race.times["first"] = 0.5
    assert race.in_a_new_process().candidate == race.decide(rows=299).candidate == "rogue"
    assert not race.timed
    assert race.decide(rows=30).candidate == race.decide(dtype=torch.float16).candidate == "first"


def test_another_device_or_version_has_its_own_file(race, monkeypatch):
    race.decide()
    saved = json.loads(store.path_for(CPU).read_text())
    assert saved["torch"] == torch.__version__
    assert [*saved["seconds"].values()] == [TIMES]
    monkeypatch.setattr(store, "identity", lambda device: {"gpu": "another"})
    race.times["first"] = 0.5
    assert race.in_a_new_process().candidate == "first"
    assert len([*store.path_for(CPU).parent.glob("*.json")]) == 2


@pytest.mark.filterwarnings("ignore:bconv does without")
def test_a_remembered_winner_is_checked_again_and_a_mended_one_comes_back(race):
    race.decide()
    race.runs["rogue"] = one_wrong_element
    assert race.in_a_new_process().candidate == "quick"
    assert race.in_a_new_process().candidate == "quick"
    assert not race.timed
    race.runs["rogue"] = double
    assert race.in_a_new_process().candidate == "rogue"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\x00",
        lambda text: b"[" * 100_000,
        lambda text: b"[]",
        lambda text: text.replace(b'"version": 1', b'"version": 2'),
        lambda text: text.replace(b"1.0,", b"null,"),
        lambda text: text.replace(b'"rogue"', b'"gone"'),
    ],
    ids=["cut off", "binary", "deep", "list", "newer", "no number", "unknown name"],
)
def test_a_damaged_file_is_measured_anew_and_replaced(race, damage):
    race.decide()
    path = store.path_for(CPU)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    race.times["first"] = 0.5
    assert race.in_a_new_process().candidate == "first"
    assert path.read_bytes() == whole.replace(b'"first": 3.0', b'"first": 0.5')


def test_a_cache_that_cannot_be_written_does_no_harm(race, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert race.decide().candidate == race.in_a_new_process().candidate == "rogue"


def test_writers_lose_none_of_each_others_times(race, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_SECONDS", -1)
    writers = [threading.Thread(target=store.remember, args=(CPU, key, TIMES)) for key in "abcd"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [store.recall(CPU, key) for key in "abcd"] == [TIMES] * 4


@pytest.mark.filterwarnings("ignore:bconv does without")
@pytest.mark.parametrize(
    "switch", ["torch.backends.cudnn.deterministic", "torch.are_deterministic_algorithms_enabled"]
)
def test_deterministic_mode_takes_the_first_that_agrees(race, monkeypatch, switch):
    race.runs["rogue"] = one_wrong_element
    assert race.decide().candidate == "quick"
    race.timed.clear()
    monkeypatch.setattr(switch, True if "cudnn" in switch else lambda: True)
    assert race.decide().candidate == "first"
    assert not race.timed


def test_a_capture_starts_no_trial(race, monkeypatch):
    race.decide()
    race.runs = dict.fromkeys(race.runs, raising(KeyboardInterrupt()))
    with monkeypatch.context() as patch:
        patch.setattr(selection, "is_capturing", lambda device: True)
        assert race.decide().candidate == "rogue"
        assert race.decide(rows=5).candidate == "torch"
    race.runs = {"quick": double}
    assert race.decide(rows=5).candidate == "quick"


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
    assert race.decide().candidate == chosen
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


def trial_fault(kernels, call, change):
    """Of a candidate that is plain PyTorch at the call's precision, with its argmax changed."""
    work = kernels.forward_work

    def run(inputs, outs):
        work.plain(inputs, outs)
        outs[1].copy_(change(call._make(inputs), outs[1]))

    trial = trials.Trials(work, {"rogue": run}, call, [call.empty_output(), call.empty_kept()])
    trial.passes("rogue")
    return trial.faults["rogue"]


def stem_call(dtype, window=(7, 2, 3)):
    weight, bias = torch.empty(8, 3, 7, 7, dtype=dtype), torch.empty(8, dtype=dtype)
    return StemCall(torch.empty(2, 36, 41, 3, dtype=torch.uint8), weight, bias, *window)


def one_loser(call, argmax):
    maps = call._convolved() if isinstance(call, StemCall) else call.x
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
    assert trial_fault(stem.KERNELS, stem_call(dtype, window), lambda call, argmax: argmax) is None


@pytest.mark.filterwarnings("ignore:bconv does without")
@pytest.mark.parametrize("change", [one_loser, one_in_the_padding, one_past_the_window])
@pytest.mark.parametrize("dtype", trials.LIMITS, ids=str)
def test_one_position_that_holds_no_maximum_is_refused(dtype, change):
    assert "chosen maxima differ" in trial_fault(stem.KERNELS, stem_call(dtype), change)
    call = PoolCall(torch.empty(2, 3, 12, 12, dtype=dtype), 7, 2, 3)
    assert "positions differ" in trial_fault(pool.KERNELS, call, change)
