"""A user's model, encoder, agent and hooks go through every command."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from toys import Cue, read_table, train

from asyncrl import Learner, agents, experiments, optimizers
from asyncrl.explorers import LinearDecayEpsilonGreedy
from asyncrl.presets import ALGORITHMS, make_agent
from asyncrl.replay_buffers import PrioritizedReplayBuffer

MINE = """
import gymnasium as gym
import numpy as np
from torch import nn
from my_env import Lamp
from asyncrl import agents, policies
from asyncrl.nn import Branched, RecurrentSequential

open("imported", "w").close()


def make(observations, actions):
    policy = nn.Sequential(nn.Linear(8, actions.n), policies.SoftmaxCategoricalHead())
    heads = Branched(policy, nn.Linear(8, 1))
    return nn.Sequential(nn.Linear(observations.shape[0], 8), nn.Tanh(), heads)


def remembering(observations, actions):
    first, _, heads = make(observations, actions)
    return RecurrentSequential(first, nn.LSTM(8, 8), heads)


def body(observations, width=8):
    return nn.Sequential(nn.Linear(observations.shape[0], width), nn.LayerNorm(width), nn.GELU())


def precise(observations, actions):
    return make(observations, actions).double()


def too_wide(observations, actions):
    return make(gym.spaces.Box(0, 1, (5,)), actions)


def unflattened(observations):
    return nn.Unflatten(1, (1, 2))


def nothing(observations, actions):
    pass


def double(obs):
    return 2 * obs - 1


def note(env, agent, step):
    if step % 100 == 0:
        with open("noted", "a") as file:
            file.write(f"{step} ")


def short(step):
    pass


class Contrary(agents.A3C):
    def __init__(self, *args, sign: float = 1, idle=True, **settings):
        super().__init__(*args, **settings)
        self.sign = 0 if idle else sign

    def observe(self, obs, reward, *rest):
        super().observe(obs, self.sign * reward, *rest)


class Mirrored(agents.A3C):
    def __init__(self, *args, api_key=None, **settings):
        super().__init__(*args, **settings)

    def act(self, obs, info=None):
        return super().act(obs[::-1].copy(), info)


class Bare(agents.Agent):
    act = observe = None
"""
QUICK = "--steps 600 --lr 0.02 --gamma 0 --mode in-process --eval-episodes 2 --eval-interval 300"


@pytest.fixture(autouse=True)
def _mine(cli):
    Path("mine.py").write_text(MINE)
    yield
    sys.modules.pop("mine", None)


def score(cli, line):
    return json.loads(cli(f"eval {line} --episodes 5 --json"))["mean"]


@pytest.mark.parametrize("flags", ["mine:make", "mine.py:remembering", "mine:make --normalize"])
def test_a_model_trains_resumes_and_plays_with_the_recipes_defaults(cli, flags):
    cli(f"train a3c my_env:Lamp --model {flags} {QUICK} --t-max 5 --outdir a")
    assert "A run keeps its model" in cli("resume a --steps 900 --model mine:body", fails=True)
    cli("resume a --steps 900")
    assert score(cli, "a") == 10
    agent = Learner.load("a").agent
    assert (agent.backend, agent.act_deterministically) == ("compiled", None)
    assert sum(x.numel() for x in agent.model.parameters()) in (51, 627)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_encoder_feeds_the_heads_of_any_algorithm(cli, algorithm):
    start = "--set replay_start_size=50" * (algorithm in ("dqn", "acer"))
    rollouts = {"dqn": "", "ppo": "--set update_interval=50"}.get(algorithm, "--t-max 5")
    cli(f"train {algorithm} my_env:Lamp --encoder mine:body {QUICK} {start} {rollouts} --outdir a")
    assert score(cli, "a") == 10
    assert any(isinstance(x, torch.nn.LayerNorm) for x in Learner.load("a").agent.model.modules())


def test_an_agent_of_ones_own_takes_its_settings_and_its_parents(cli):
    cli(f"train mine:Contrary my_env:Lamp --set sign=-1 --set idle=no --t-max 5 {QUICK} --outdir a")
    cli("resume a --steps 900")
    assert score(cli, "a --last --no-sample") == 0
    assert type(Learner.load("a").agent).__name__ == "Contrary"


def test_objects_are_saved_by_name_if_they_have_one(cli):
    sys.path.insert(0, ".")
    import mine

    named = Learner(
        mine.Contrary, "my_env:Lamp", model=mine.make, outdir="a", gamma=0, lr=0.02, idle=False
    )
    named.learn(1500, mode="in-process", eval_episodes=1, verbose=False)
    assert score(cli, "a") == 10

    Learner("a3c", "my_env:Lamp", model=lambda *spaces: mine.make(*spaces)).save("policy")
    assert "add --model MODULE:NAME" in cli("eval policy", fails=True)
    cli("eval policy --model mine:make --episodes 1")


def test_predict_takes_an_agents_own_act_and_export_refuses_it(cli):
    secret = "--set api_key=sk-abcdefghij123"
    cli(f"train mine:Mirrored my_env:Lamp --model mine:make {QUICK} --t-max 5 {secret} --outdir a")
    learner = Learner.load("a")
    assert learner.predict([[1, 0], [0, 1]], deterministic=True).tolist() == [0, 1]
    assert "an act of its own" in cli("export a --out p.pt2", fails=True)
    assert not any(b"abcdefghij" in x.read_bytes() for x in Path("a").rglob("*") if x.is_file())
    assert "--set api_key=" in cli("resume a --steps 700", fails=True)


def test_code_from_two_folders_is_found_from_a_third(cli, monkeypatch):
    cli(f"train a3c my_env:Lamp --model mine:make {QUICK} --steps 100 --outdir a")
    for folder in ("second", "third"):
        Path(folder).mkdir()
    Path("second/more.py").write_text("from mine import note")
    monkeypatch.chdir("second")
    cli("resume ../a --steps 200 --hook more:note")
    monkeypatch.chdir("../third")
    sys.modules.pop("more")
    sys.path[:] = [x for x in sys.path if not x.endswith("second")]
    cli("resume ../a --steps 300")
    assert Path("noted").read_text() == "300 "


@pytest.mark.parametrize("flags", ["--env CartPole-v0", "--set t_max=3", "--max-episode-len 9"])
def test_a_resume_changes_nothing_that_the_run_keeps(cli, flags):
    cli(f"train a3c CartPole-v1 {QUICK} --steps 20 --outdir a")
    assert "A run keeps its" in cli(f"resume a --steps 40 {flags}", fails=True)


def test_a_runs_file_is_a_strangers_even_without_the_run(cli):
    Path("run.toml").write_text('format = 2\nalgorithm = "mine:Contrary"\nenv = "CartPole-v1"')
    assert "wants to run 'mine:Contrary'" in cli("train --config run.toml", fails=True)
    assert not Path("imported").exists()


def test_a_hook_is_kept_by_a_resume(cli):
    cli(f"train a3c my_env:Lamp --hook mine:note {QUICK} --steps 200 --outdir a")
    cli("resume a --steps 400")
    Learner.load("a").learn(100, verbose=False)
    assert Path("noted").read_text() == "100 200 300 400 500 "


def test_a_strangers_model_agent_and_hook_run_only_once_named(cli, monkeypatch, tmp_path):
    code = "--model mine:make --hook mine:note --set phi=mine:double"
    cli(f"train mine:Contrary my_env:Lamp {code} {QUICK} --steps 100 --outdir a")
    Learner.load("a").save("policy")
    for number, line in enumerate(["eval a", "eval policy", "resume a --steps 200"]):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / f"user {number}"))
        Path("imported").unlink()
        del sys.modules["mine"]
        error = cli(line, fails=True)
        assert not Path("imported").exists()
        cli(error.rpartition("asyncrl ")[2])
    assert Path("noted").read_text() == "100 200 "


def test_a_strangers_hook_alone_is_refused_in_python_too(cli, monkeypatch, tmp_path):
    cli(f"train a3c CartPole-v1 --hook mine:note {QUICK} --steps 100 --outdir a")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    learner = Learner.load("a")
    with pytest.raises(ValueError, match="mine:note"):
        learner.learn(100)
    learner.learn(100, hooks=["mine:note"], verbose=False)
    assert Path("noted").read_text() == "100 200 "


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a3c --model mine:too_wide", "The model does not take this env's observations"),
        ("a3c --model mine:precise", "keep them float32"),
        ("dqn --model mine:make", "The model must return"),
        ("a3c --model mine:nothing", "must return an nn.Module"),
        ("a3c --model mine:note", "a function of (observation_space, action_space)"),
        ("a3c --model mine:mak", "Did you mean make?"),
        ("a3c --model make", "names no module"),
        ("a3c --model mine:make --hidden-sizes 8", "hidden_sizes would have no effect"),
        ("a3c --model mine:make --recurrent", "RecurrentSequential"),
        ("a3c --encoder mine:unflattened", "features of shape [batch, width]"),
        ("a3c --hook mine:short", "a function of (env, agent, step)"),
        ("a3c --hook mine:absent", "no function or class 'absent'"),
        ("a3c --preset paper", "for Atari's frames"),
        ("mine:Bare", "Subclass one"),
        ("mine:make", "algorithm is <function make"),
    ],
)
def test_what_does_not_fit_gets_one_error_and_no_folder(cli, words, message):
    algorithm, _, flags = words.partition(" ")
    error = cli(f"train {algorithm} my_env:Lamp {flags} --steps 20 --outdir a", fails=True)
    assert message in error
    assert len(error.splitlines()) == 1
    assert not Path("a").exists()


def test_a_run_of_the_trainer_needs_only_its_env_and_model_named(cli):
    sys.path.insert(0, ".")
    import mine

    def set_rate(env, agent, value):
        agent.optimizer.param_groups[0]["lr"] = value

    model = mine.make(Cue.observation_space, Cue().action_space)
    optimizer = optimizers.SharedRMSpropEpsInsideSqrt(model.parameters(), 0.02, eps=0.1, alpha=0.9)
    agent = agents.A3C(model, optimizer, 5, 0, beta=0.03, phi=mine.double)
    hooks = [experiments.LinearInterpolationHook(1000, 0.02, 0, set_rate)]
    train("a", agent=agent, steps=1000, eval_interval=500, global_step_hooks=hooks)

    assert "--model MODULE:NAME --set phi=MODULE:NAME" in cli(
        "eval a --env my_env:Lamp", fails=True
    )
    names = "--env my_env:Lamp --model mine:make --set phi=mine:double"
    assert score(cli, f"a {names} --no-sample") == 10
    cli(f"resume a {names} --steps 2000")
    assert score(cli, "a --last --no-sample") == 10  # It has the names now.
    assert [row["steps"] for row in read_table(Path("a/scores.txt"))] == [500, 1000, 1500, 2000]
    rates = [x["learning_rate"] for x in read_table(Path("a/progress.csv")) if x["step"] > 1100]
    assert 0.01 > rates[0] > 0.002 > rates[-1]
    resumed = Learner.load("a").agent
    assert (type(resumed.optimizer), resumed.beta) == (type(optimizer), 0.03)
    assert resumed.optimizer.param_groups[0]["alpha"] == 0.9


def test_a_run_of_a_default_agent_needs_only_its_env_named(cli):
    settings = {"dueling": True, "hidden_sizes": [8], "num_steps": 2, "replay_start_size": 50}
    agent = make_agent("dqn", Cue(), gamma=0, lr=0.02, **settings)
    experiments.train_agent_with_evaluation(agent, Cue(), 300, None, 2, 300, "a")
    assert "name it with --env" in cli("eval a", fails=True)
    cli("resume a --env my_env:Lamp --steps 600")
    assert score(cli, "a") == 10
    assert read_table(Path("a/scores.txt"))[-1]["rlen"] == 600


def test_a_hand_built_dqn_resumes_with_its_replay_and_exploration(cli):
    Path("q.py").write_text("from torch import nn\nmake = lambda o, a: nn.Linear(2, 2)")
    model, buffer = torch.nn.Linear(2, 2), PrioritizedReplayBuffer(777, num_steps=2)
    explorer = LinearDecayEpsilonGreedy(0.9, 0.3, 55, Cue().action_space.sample)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    agent = agents.DQN(model, optimizer, buffer, 0.5, explorer, replay_start_size=20)
    experiments.train_agent_with_evaluation(agent, Cue(), 50, None, 1, 50, "a")
    cli("resume a --env my_env:Lamp --model q:make --steps 100")
    again = Learner.load("a").agent
    assert (type(again.replay_buffer), again.replay_buffer.capacity) == (type(buffer), 777)
    assert (again.explorer.end_epsilon, again.explorer.decay_steps) == (0.3, 55)
    assert again.optimizer.defaults["weight_decay"] == 0.01


def test_an_optimizer_of_two_groups_plays_and_is_not_resumed_as_another(cli):
    sys.path.insert(0, ".")
    import mine

    model = mine.make(Cue.observation_space, Cue().action_space)
    groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
    train("a", agent=agents.A3C(model, optimizers.SharedAdam(groups), 5, 0), steps=20)
    names = "--env my_env:Lamp --model mine:make"
    assert "Mean score" in cli(f"eval a {names} --episodes 1")
    assert "its own optimizer" in cli(f"resume a {names} --steps 40", fails=True)


def test_a_format_1_run_of_the_trainer_plays_and_resumes(cli, fixtures):
    shutil.copytree(fixtures / "run-format-1", "a")
    Path("old.py").write_text("from toys import mlp\nmake = lambda o, a: mlp(width=4)")
    names = "--env my_env:Lamp --model old:make"
    assert re.search(r"Mean score: \d", cli(f"eval a {names} --episodes 1"))
    cli(f"resume a {names} --steps 150")
    assert Path("a/150_finish").exists()


def test_a_mirror_brings_a_run_to_a_new_machine(cli, tmp_path):
    Path("store").mkdir()
    cli(f"train a3c my_env:Lamp {QUICK} --t-max 5 --lr 0.003 --mirror {tmp_path}/store --outdir a")
    cli(f"resume b --mirror {tmp_path}/store --steps 900")
    assert [row["steps"] for row in read_table(Path("b/scores.txt"))] == [300, 600, 900]
    assert score(cli, "b") == 10
