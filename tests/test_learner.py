import gc
import json

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from toys import Cue, Journal, read_table

from asyncrl import Learner, explorers
from asyncrl.callbacks import EarlyStopping
from asyncrl.cli.main import main
from asyncrl.network.inputs import unbatch
from asyncrl.presets.features import Features
from asyncrl.trees import map_leaves

CUES = np.eye(2, dtype=np.float32)
MIXED = spaces.Dict(
    z=spaces.Box(0, 255, (5, 6, 3), np.uint8),
    a=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4], start=[1, 0])]),
    b=spaces.Box(np.array([[-np.inf, 0]]), np.array([[np.inf, 1]]), dtype=np.float64),
    c=spaces.MultiBinary(2),
)
BOX = spaces.Box(np.float32([[-1, 0]]), np.float32([[2, 5]]))
WIDE = spaces.Box(-2, 2, (5,))
CASES = {
    "mixed": ("a3c", MIXED, spaces.Discrete(3, start=5), {}),
    "multi-discrete": ("a3c", spaces.Discrete(9), spaces.MultiDiscrete([2, 5], start=[1, 1]), {}),
    "multi-binary": ("a3c", BOX, spaces.MultiBinary(3), {"normalize": True}),
    "box": ("acer", BOX, BOX, {}),
    "image": ("n-step-q", spaces.Box(0, 255, (2, 4, 4, 3), np.uint8), spaces.Discrete(4), {}),
    "c51": ("dqn", BOX, spaces.Discrete(4), {"c51": (0, 1), "dueling": True}),
    "naf": ("dqn", BOX, BOX, {}),
    "lstm": ("acer", WIDE, spaces.Discrete(4), {"recurrent": True}),
    "mqn": ("dqn", WIDE, spaces.Discrete(4), {"memory": "mqn", "episodic_update_len": 3}),
}


def untrained(case):
    algorithm, observations, actions, settings = CASES[case]
    env = gym.Env()
    env.observation_space, env.action_space = observations, actions
    learner = Learner(algorithm, env, hidden_sizes=[8], **settings)
    for weight in learner.agent.model.parameters():
        torch.nn.init.normal_(weight, std=0.5 * (weight.ndim > 1))
    observations.seed(0)
    return learner, [observations.sample() for _ in range(12)]


def stacked(rows):
    return gym.vector.utils.concatenate(
        MIXED, rows, gym.vector.utils.create_empty_array(MIXED, len(rows))
    )


def test_learn_goes_on_and_returns_each_calls_history(capfd):
    learner = Learner("a3c", Cue, lr=0.01, gamma=0)
    first = learner.learn(1000, mode="sync", workers=2, eval_interval=500, verbose=False)
    second = learner.learn(2000)
    assert [x.step for x in first.evaluations + second.evaluations] == [*range(500, 3001, 500)]
    assert learner.steps == 3000
    assert learner.evaluate(3)["mean"] == 10
    assert (learner.predict(CUES[1]), learner.predict(CUES).tolist()) == (1, [0, 1])
    outdir = learner.outdir
    del learner
    gc.collect()
    assert not outdir.exists()


def test_callbacks_and_hooks_reach_the_run(tmp_path):
    learner, journal = Learner("dqn", Cue), Journal(tmp_path / "steps")
    hooks = [lambda env, agent, step: journal.add(step)]
    history = learner.learn(10**6, [EarlyStopping(0)], hooks=hooks, eval_interval=50)
    assert "reached" in history.stop_reason
    assert learner.steps == len(journal.read()) < 10**6


def test_copies_of_a_seeded_env_play_different_games(tmp_path):
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    journal = Journal(tmp_path / "seeds")
    hooks = [lambda env, agent, step: journal.add(env.unwrapped.np_random_seed)]
    Learner("a3c", env).learn(400, hooks=hooks, workers=1, envs_per_worker=3, eval_interval=999)
    assert len({seed for (seed,) in journal.read()}) == 3


def test_a_runs_folder_loads_and_goes_on(tmp_path):
    explorer = explorers.Greedy()
    Learner("dqn", Cue, outdir=tmp_path, explorer=explorer, hidden_sizes=[3]).learn(100)
    with pytest.raises(SystemExit, match="its own explorer, which it could not save"):
        main(["resume", str(tmp_path), "--env", "toys:Cue"])
    with pytest.raises(ValueError, match="so it has no name"):
        Learner.load(tmp_path)
    with pytest.raises(ValueError, match="already holds a run"):
        Learner("dqn", Cue, outdir=tmp_path).learn(100)
    with pytest.raises(ValueError, match="explorer"):
        Learner.load(tmp_path, Cue).learn(50)
    Learner.load(tmp_path, Cue, explorer=explorer).learn(50)
    assert read_table(tmp_path / "scores.txt")[-1]["steps"] == 150


@pytest.mark.parametrize("case", CASES)
def test_predictions_are_the_agents_and_survive_a_file(tmp_path, case):
    learner, observations = untrained(case)
    learner.save(tmp_path / "policy.safetensors")
    loaded, space = Learner.load(tmp_path / "policy.safetensors"), CASES[case][2]
    assert repr(loaded._experiment.spaces) == repr(learner._experiment.spaces)
    actions = [loaded.predict(obs) for obs in observations]
    assert all(map(space.contains, actions))
    assert len({str(action) for action in actions}) > 1
    with learner.agent.eval_mode():
        own = [learner.agent.act(obs) for obs in observations]
    wanted = np.reshape(own, np.shape(actions)) + getattr(space, "start", 0)
    np.testing.assert_allclose(actions, wanted, atol=1e-4)
    if not learner.agent.recurrent:
        np.testing.assert_allclose(learner.predict(observations), actions, atol=1e-4)


def test_a_batch_may_come_field_by_field():
    learner, observations = untrained("mixed")
    np.testing.assert_equal(learner.predict(stacked(observations)), learner.predict(observations))
    phi = Features(MIXED)
    np.testing.assert_equal(
        unbatch(phi._of_batch(stacked(observations))), [*map(phi, observations)]
    )


@pytest.mark.parametrize("case", ["lstm", "mqn"])
def test_each_row_has_a_memory_until_its_episode_starts(case):
    learner, observations = untrained(case)
    alone = [learner.predict(x, episode_start=t in (0, 6)) for t, x in enumerate(observations)]
    pairs = [
        learner.predict([x, x], episode_start=[t == 6, True]) for t, x in enumerate(observations)
    ]
    assert [pair[0] for pair in pairs] == alone != [pair[1] for pair in pairs]


def test_probabilities_are_those_of_the_samples():
    learner, (obs, *_) = untrained("mixed")
    for weight in learner.agent.model.parameters():
        weight.detach().mul_(0.3)
    mask, rows = [1, 0, 1], [obs] * 1000
    probabilities = learner.action_probability(obs, action_mask=mask)
    drawn = learner.predict(rows, deterministic=False, action_mask=[mask] * 1000)
    np.testing.assert_allclose(np.bincount(drawn - 5, minlength=3) / 1000, probabilities, atol=0.05)
    assert probabilities[1] == 0 < probabilities[0] < 1
    each = learner.action_probability([obs] * 3, [5, 6, 7])
    np.testing.assert_allclose(each, learner.action_probability(obs), rtol=1e-4)


def test_a_q_learners_probability_is_on_its_best_and_a_box_has_a_density():
    learner, observations = untrained("c51")
    np.testing.assert_equal(
        learner.action_probability(observations), np.eye(4)[learner.predict(observations)]
    )
    learner, (obs, *_) = untrained("box")
    normal = learner.agent.model(torch.as_tensor(obs))[0]
    peak = 1 / (2 * np.pi * normal.stddev.prod().item())
    assert learner.action_probability(obs, learner.predict(obs)) == pytest.approx(peak, rel=1e-3)


@pytest.mark.parametrize("case", [case for case in CASES if case != "mqn"])
def test_an_exported_policy_acts_the_same(tmp_path, case):
    learner, observations = untrained(case)
    masked = (
        {"action_mask": torch.tensor([[True, False, True, True]] * 12)} if case == "lstm" else {}
    )
    torch.export.save(learner.export(action_mask=bool(masked)), tmp_path / "policy.pt2")
    policy = torch.export.load(tmp_path / "policy.pt2").module()
    batch = stacked(observations) if case == "mixed" else np.array(observations)
    tensors, state = map_leaves(torch.from_numpy, batch), torch.zeros(12, 2, 8)
    for _ in range(3):
        if case == "lstm":
            actions, state = policy(tensors, state=state, **masked)
        else:
            actions = policy(tensors)
        wanted = learner.predict(batch, **{name: x.numpy() for name, x in masked.items()})
        np.testing.assert_allclose(actions.numpy(), wanted, atol=1e-4)
    if case == "box":
        assert policy(tensors[:1]).shape == (1, 1, 2)


def test_a_policy_of_format_1_plays_and_learns_on(fixtures, tmp_path):
    learner = Learner.load(fixtures / "policy-format-1.safetensors", outdir=tmp_path)
    assert learner.evaluate(3)["min"] > 100
    assert learner.learn(20, eval_interval=20, eval_episodes=1).evaluations[0].mean > 100


def test_an_atari_policy_loads_without_its_game(tmp_path):
    learner, frames = Learner("a3c", "Pong"), np.full((4, 84, 84), 90, np.uint8)
    learner.save(tmp_path / "pong")
    loaded = Learner.load(tmp_path / "pong")
    np.testing.assert_equal(loaded.action_probability(frames), learner.action_probability(frames))


def test_a_bad_policy_file_is_named(tmp_path, fixtures):
    path = tmp_path / "bad"
    path.write_bytes((fixtures / "policy-format-1.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match="bad: it is damaged"):
        Learner.load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path, {"asyncrl": json.dumps({"format": 3})})
    with pytest.raises(ValueError, match="upgrade asyncrl"):
        Learner.load(path)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.predict(np.ones(3)), "no finite observation"),
        (lambda x: x.predict([np.nan, 0]), "no finite observation"),
        (lambda x: x.predict(Cue().reset()), "obs, info = "),
        (lambda x: x.predict(CUES[0], action_mask=[0, 0]), "no legal action"),
        (lambda x: x.action_probability(CUES, [0, 2]), "actions is"),
        (lambda x: x.learn(0), "steps is 0"),
        (lambda x: x.learn(9, mode="fast"), "mode is 'fast'"),
        (lambda x: Learner("a3c", Cue, learning_rate=1), "no setting 'learning_rate'"),
        (lambda x: Learner("a3c", Cue, workers=2), "pass it to learn"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(Learner("a3c", Cue))


def test_the_ways_to_go_on_are_a_learners_own(tmp_path, caplog):
    def crash(env, agent, step):
        if step == 8:
            raise KeyError(step)

    with pytest.raises(KeyError):
        Learner("a3c", "CartPole-v1", outdir=tmp_path).learn(9, hooks=[crash], mode="in-process")
    with pytest.raises(ValueError, match="already holds a run") as caught:
        Learner("a3c", "CartPole-v1", outdir=tmp_path).learn(9)
    for said in (caplog.text, str(caught.value)):
        assert f"Learner.load({str(tmp_path)!r})" in said


def test_learn_counts_from_the_runs_last_save(tmp_path):
    learner = Learner("a3c", "CartPole-v1", outdir=tmp_path)
    learner.learn(4, None, mode="in-process")
    Learner.load(tmp_path).learn(10)
    learner.learn(5)
    assert learner.steps == 19


def test_load_is_not_taken_for_a_change_in_place(tmp_path):
    with pytest.raises(TypeError, match=r"learner = Learner\.load"):
        Learner("a3c", Cue).load(tmp_path)
