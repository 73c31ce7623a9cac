"""Runs and policies of every format open, act as they did, and go on with their own settings."""

import json
import shutil
import tomllib

import gymnasium as gym
import numpy as np
import pytest
import tomli_w
import torch
from toys import Catch, train

from asyncrl import Learner
from asyncrl.__main__ import main
from asyncrl.presets import make_agent


def recipe(save):
    settings = json.loads((save / "manifest.json").read_text())["settings"]
    assert [settings[x] for x in ("t_max", "gae_lambda", "beta")] == [16, 0, 0.1]
    assert not any(settings[x] for x in ("batch_envs", "scale_rewards"))
    (group,) = torch.load(save / "optimizer.pt")["param_groups"]
    assert (group["lr"], tuple(group["betas"])) == (1e-3, (0.9, 0.999))
    weights = torch.load(save / "model.pt")
    assert weights.get("0.count", -1) == -1  # Nothing is standardised.
    assert not any(x for name, x in weights.items() if name.endswith("has_tanh"))
    return [settings[x] for x in ("gamma", "act_deterministically", "keep_loss_scale_same")]


@pytest.fixture
def old_run(fixtures, tmp_path):
    """A3C on Pendulum, with its defaults and `--set keep_loss_scale_same=no`, which was true."""
    return shutil.copytree(fixtures / "box-run-format-1", tmp_path / "run")


@pytest.mark.parametrize("name", ["box-run-format-1", "box-policy-format-1.safetensors"])
def test_format_1_acts_as_it_did(fixtures, name):
    learner = Learner.load(fixtures / name)
    assert learner.predict([1, 0, 2]) == pytest.approx([0.04359223], abs=1e-6)
    assert (learner.agent.gamma, learner.agent.keep_loss_scale_same) == (0.9, True)


def test_a_format_1_run_keeps_its_recipe_through_resumes_and_a_repeat(old_run, tmp_path):
    main(["train", "--config", str(old_run / "run.toml"), "--outdir", str(tmp_path / "again")])
    for steps in ("250", "300"):
        main(["resume", str(old_run), "--steps", steps])
    assert recipe(old_run / "300_finish") == recipe(tmp_path / "again/best") == [0.9, True, True]


def test_a_program_resumes_with_the_defaults_that_its_run_began_with(old_run):
    def make_env(index=0, test=False):
        return gym.make("Pendulum-v1")

    agent = make_agent("a3c", make_env(), hidden_sizes=[3])
    agent.load(old_run)
    with agent.eval_mode():
        assert agent.act(np.float32([1, 0, 2])) == pytest.approx([0.04359223], abs=1e-6)
    assert [type(x) for x in agent.model[-1].child_modules[1]][1] is torch.nn.ReLU
    train(old_run, agent=agent, make_env=make_env, steps=250, resume=True)
    assert recipe(old_run / "250_finish")[:2] == [0.9, True]


def test_a_change_on_load_beats_a_format_1_checkpoint(old_run):
    learner = Learner.load(old_run, lr=1e-5, gamma=0.5)
    learner.learn(50, verbose=False)
    assert (learner.agent.optimizer.param_groups[0]["lr"], learner.agent.gamma) == (1e-5, 0.5)


@pytest.mark.parametrize(
    ("env", "settings"), [(Catch, {}), ("Pong", {"preset": "plain", "recurrent": True})]
)
def test_the_layers_that_format_1_recorded_for_an_image_were_never_built(tmp_path, env, settings):
    learner = Learner("a3c", env, outdir=tmp_path, max_episode_len=5, **settings)
    learner.learn(5, mode="in-process", eval_interval=100, verbose=False)
    config = tomllib.loads((tmp_path / "run.toml").read_text())
    config["agent"].pop("preset", None)
    config["agent"]["hidden_sizes"] = [64, 64]
    (tmp_path / "run.toml").write_text(tomli_w.dumps(config | {"format": 1, "workers": 2}))
    loaded = Learner.load(tmp_path, env)
    assert str(loaded.agent.model) == str(learner.agent.model)
    loaded.learn(5, verbose=False)
    assert loaded.steps == 10


def test_format_2_holds_none_tuples_and_the_way_to_act(fixtures, tmp_path):
    main(["train", "--config", str(fixtures / "run-format-2.toml"), "--outdir", str(tmp_path)])
    policy = Learner.load(fixtures / "policy-format-2.safetensors")
    assert Learner.load(tmp_path).agent.truncation_threshold is None
    assert policy.agent.truncation_threshold is None
    np.testing.assert_allclose(
        policy.action_probability(0), [0.2501035, 0.2503942, 0.250036, 0.2494664], atol=1e-6
    )
    assert set(policy.predict([0] * 100)) == {0, 1, 2, 3}


@pytest.mark.parametrize(("algorithm", "preset"), [("a3c", "fast"), ("dqn", "plain")])
def test_a_stored_atari_run_that_names_no_preset_keeps_its_own(tmp_path, algorithm, preset):
    learner = Learner(algorithm, "Pong", outdir=tmp_path, max_episode_len=5, preset=preset)
    learner.learn(5, mode="in-process", eval_interval=100, verbose=False)
    config = tomllib.loads((tmp_path / "run.toml").read_text())
    del config["agent"]["preset"]
    (tmp_path / "run.toml").write_text(tomli_w.dumps(config))
    old, loaded = learner.agent, Learner.load(tmp_path).agent
    assert (str(loaded.model), type(loaded.optimizer)) == (str(old.model), type(old.optimizer))
    assert loaded.optimizer.defaults == old.optimizer.defaults


def test_the_fast_presets_weights_have_the_names_and_shapes_that_were_stored():
    shapes = {"0.limit": (), "0.mean": (84, 84), "0.scale": ()}
    layers = {"1": (16, 4, 8, 8), "3": (32, 16, 4, 4), "6": (256, 2592)}
    layers |= {"8.child_modules.0.0": (6, 256), "8.child_modules.1": (1, 256)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    model = Learner("a3c", "Pong", preset="fast").agent.model
    assert {name: x.shape for name, x in model.state_dict().items()} == shapes
