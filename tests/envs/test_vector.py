import sys
import threading
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from bconv.envs import vector
from bconv.envs.bindings import ProcgenGymBinding, installed_binding
from bconv.envs.games import ENGINES, GAMES, MODES, Levels, is_installed
from bconv.envs.vector import (
    EnvpoolEnvironments,
    MissingDependencyError,
    NoGameStateError,
    make_environments,
)

NOTHING = 4


def test_seed_fixes_the_levels():
    first, again, other = (
        make_environments(Levels("maze"), 4, seed).first_frames() for seed in (1, 1, 2)
    )
    assert (first.shape, first.dtype) == ((4, 64, 64, 3), np.uint8)
    assert np.array_equal(first, again)
    assert not any(np.array_equal(a, b) for a in first for b in other)


def test_games_draw_into_the_given_memory():
    frames = np.empty((3, 64, 64, 3), np.uint8)
    games, plain = (make_environments(Levels("plunder"), 3, 0, 2, None, f) for f in (frames, None))
    assert games.first_frames() is frames
    assert np.array_equal(frames, plain.first_frames())
    for actions in np.random.default_rng(0).integers(15, size=(10, 3)):
        step = games.step(actions)
        assert step.frames is frames
        assert all(map(np.array_equal, step, plain.step(actions)))
    for unfit in (frames[:2], frames[::-1], frames.astype(np.int8)):
        with pytest.raises(ValueError, match="frames must be a writable, contiguous uint8"):
            make_environments(Levels("maze"), 3, 0, frames=unfit)


def test_games_can_be_collected_while_cffi_holds_its_lock():
    pytest.importorskip("procgen", reason="only the original package uses cffi")
    games = make_environments(Levels("maze"), 1, seed=0)._games._games
    closing = threading.Thread(target=games.close)
    with games._ffi._lock:
        closing.start()
        closing.join(timeout=20)
        assert not closing.is_alive()


def test_no_step_is_spent_on_a_reset():
    games = make_environments(Levels("maze"), 2, seed=0)
    first = games.first_frames()
    steps = [games.step(np.full(2, NOTHING)) for _ in range(1000)]
    assert [t for t, step in enumerate(steps) if step.ended.any()] == [499, 999]
    assert np.array_equal(steps[498].frames, first)
    assert not np.array_equal(steps[499].frames, first)
    assert np.array_equal(steps[499].frames, steps[500].frames)


def test_cheese_pays_ten_and_ends_the_episode():
    games, random = make_environments(Levels("maze"), 16, seed=0), np.random.default_rng(0)
    games.first_frames()
    steps = [games.step(random.integers(15, size=16)) for _ in range(200)]
    assert any(step.ended.any() for step in steps)
    assert all(np.array_equal(step.rewards, 10 * step.ended) for step in steps)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Levels("pong"), "unknown game 'pong'; choose one of bigfish"),
        (lambda: Levels("maze", mode="extreme"), "mode must be easy or hard"),
        (lambda: Levels("maze", 2**31 - 5, 10), "level seeds"),
        (lambda: make_environments(Levels("maze"), 0, 0), "from 1 to 524,288; got 0"),
        (lambda: make_environments(Levels("maze"), 10**6, 0), "from 1 to 524,288"),
        (lambda: make_environments(Levels("maze"), 1, 0, engine="gym"), "engine must be"),
        (lambda: make_environments(Levels("maze"), 1, -1), "seed must be"),
    ],
)
def test_bad_options_never_reach_procgen(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("library", "ending"),
    [
        ("libGL.so.1", "install libgl1 libglib2.0-0"),
        ("libQt5Gui", "install libqt5gui5"),
        ("x", r"file\)"),
    ],
)
def test_a_missing_library_names_its_own_package_only(monkeypatch, library, ending):
    def unloadable(*arguments):
        raise OSError(f"{library}: cannot open shared object file")

    monkeypatch.setitem(vector._ENGINE_CLASSES, vector.installed_engine(), unloadable)
    with pytest.raises(MissingDependencyError, match=f"{ending}$"):
        make_environments(Levels("maze"), 1, 0)


def test_a_missing_engine_says_what_the_extra_installs(monkeypatch):
    for module in (*ENGINES, "procgen_gym"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingDependencyError, match=r"pip install .* NumPy below 2.* no engine"):
        make_environments(Levels("maze"), 1, 0)


def test_a_folder_named_procgen_is_no_engine(monkeypatch, tmp_path):
    (tmp_path / "procgen").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for module in ("procgen", "procgen_gym"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert not is_installed("procgen")
    assert installed_binding() is ProcgenGymBinding


@pytest.mark.skipif(not is_installed("procgen"), reason="envpool draws other pixels")
def test_every_package_of_procgen_plays_the_same_maze():
    games, checksum = make_environments(Levels("maze"), 8, seed=0), 0
    for actions in np.random.RandomState(0).randint(15, size=(100, 8)):
        for array in games.step(actions):
            checksum = zlib.crc32(array.tobytes(), checksum)
    assert checksum == 550023071  # of procgen-mirror 0.10.7


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("game", GAMES)
def test_restored_games_go_on_alike(game, mode):
    games, other = (make_environments(Levels(game, mode=mode), 2, seed) for seed in (0, 1))
    actions = np.random.default_rng(0).integers(15, size=(80, 2))
    actions[60] = vector.GIVE_UP
    for row in actions[:30]:
        frames = games.step(row).frames
    other.restore(games.states())
    assert np.array_equal(other.first_frames(), frames)
    for row in actions[30:]:
        assert all(map(np.array_equal, games.step(row), other.step(row)))


def test_modes_differ():
    easy, hard = (make_environments(Levels("maze", mode=m), 1, 0).first_frames() for m in MODES)
    assert not np.array_equal(easy, hard)


def test_states_of_another_game_never_reach_procgen():
    maze, heist = (make_environments(Levels(game), 1, 0) for game in ("maze", "heist"))
    with pytest.raises(ValueError, match="another game"):
        maze.restore(heist.states())
    with pytest.raises(ValueError, match="got 2 states"):
        maze.restore(maze.states() * 2)


def test_every_game_needs_its_own_action():
    games = make_environments(Levels("maze"), 2, 0)
    assert games.step([NOTHING, NOTHING]).ended.tolist() == [False, False]
    with pytest.raises(ValueError, match=r"actions must be \[2\], one for each game; got \[1\]"):
        games.step(np.array([NOTHING]))


class SlowToReset:
    """As envpool: after an episode ends, the next step only resets. Frames count the steps."""

    def __init__(self, name, num_envs, **options):
        self.lengths, self.times = np.arange(num_envs) + 2, np.zeros(num_envs, np.uint8)

    def reset(self, indices=slice(None)):
        self.times[indices] = 0
        return self.times[indices].copy(), {}

    def step(self, actions):
        self.times = np.where(self.times == self.lengths, 0, self.times + 1)
        # The first game's episodes are won, and the second's time out.
        ended, first = self.times == self.lengths, self.lengths == 2
        return self.times.copy(), (self.times > 0).astype("f4"), ended & first, ended & ~first, {}


def test_envpool_shows_real_steps_only_and_no_state(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", SimpleNamespace(make_gymnasium=SlowToReset))
    games = EnvpoolEnvironments(Levels("maze"), 2, seed=0)
    games.first_frames()
    frames, rewards, ended = np.stack([games.step(np.zeros(2)) for _ in range(6)], 2)
    assert frames.tolist() == [[1, 0, 1, 0, 1, 0], [1, 2, 0, 1, 2, 0]]
    assert rewards.all()
    assert np.array_equal(ended, frames == 0)
    given = np.empty(2, np.uint8)
    games = EnvpoolEnvironments(Levels("maze"), 2, seed=0, frames=given)
    assert games.first_frames() is games.step(np.zeros(2)).frames is given
    assert given.tolist() == [1, 1]
    with pytest.raises(NoGameStateError, match="envpool does not expose"):
        games.states()
