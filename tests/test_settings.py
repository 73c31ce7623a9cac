"""Every setting is applied or refused."""

import inspect
import json

import numpy as np
import pytest
import torch
from toys import Catch, Cue, Dial, read_table, train, weights

from asyncrl import Learner, agents
from asyncrl.callbacks import Callback
from asyncrl.experiments import record_demonstrations
from asyncrl.learner.saved_runs import config_of_save
from asyncrl.presets import make_agent

AGENTS = {
    "a3c": agents.A3C,
    "acer": agents.ACER,
    "one-step-q": agents.OneStepQ,
    "one-step-sarsa": agents.OneStepSarsa,
    "n-step-q": agents.NStepQ,
    "dqn": agents.DQN,
    "impala": agents.IMPALA,
    "ppo": agents.PPO,
}
OF_DQN = ("dueling", "c51", "memory", "prioritized", "num_steps", "replay_capacity")
OF_DQN += ("start_epsilon", "final_epsilon", "final_exploration_steps")
# Unlike any default. A switch is tried both ways, and an object must be refused as text.
OTHER_VALUES = {
    **dict.fromkeys(["t_max", "num_steps", "batch_size", "update_interval", "n_times_update"], 7),
    **dict.fromkeys(["minibatch_size", "n_times_replay", "target_update_interval"], 3),
    **dict.fromkeys(["replay_start_size", "replay_capacity", "final_exploration_steps"], 25),
    **dict.fromkeys(["max_grad_norm", "trust_region_delta", "truncation_threshold"], 1e-4),
    **dict.fromkeys(["episodic_update_len", "max_recurrent_sequence_len", "epochs"], 2),
    **dict.fromkeys(["clip_eps_vf", "target_kl"], 1e-4),
    "process_idx": 1,
    "gpu": 999,
    "hidden_sizes": [5],
    "c51": [-3, 3],
    "memory": "lstm",
    "final_epsilons": [0.9, 0.8, 0.7],
    "target_update_method": "soft",
    "batch_accumulator": "sum",
}
PAIRS = {"backend": ["torch", "compiled"], "final_epsilon_probs": [[0, 0, 1], [1, 0, 0]]}
QUICK = {
    "acer": {"replay_start_size": 10, "trust_region_delta": 0.001, "lr": 0.01},
    "dqn": {"replay_start_size": 10, "target_update_interval": 20, "final_exploration_steps": 50},
    "one-step-q": {"target_update_interval": 20, "final_exploration_steps": 50},
    "impala": {"lr": 0.01, "batch_size": 2},
    "ppo": {"lr": 0.02, "update_interval": 40, "epochs": 6},
}
QUICK["dqn"]["lr"] = 0.1  # So that the model and its target soon prefer other actions.
QUICK["one-step-sarsa"] = QUICK["n-step-q"] = QUICK["one-step-q"]


def outcome(algorithm, env_class, settings):
    """What an agent does and reports in a short run from a fixed seed."""
    agent, env = Learner(algorithm, env_class, **settings).agent, env_class()
    agent.enter_worker(0, 0)  # As the trainer does, which seeds an explorer.
    actions = []
    for number in range(10):
        obs, done = env.reset(seed=number)[0], False
        with agent.eval_mode() if number >= 8 else torch.enable_grad():
            while not done:
                agent.run_step += 1
                actions.append(np.ravel(action := agent.act(obs)).tolist())
                obs, reward, done, *_ = env.step(action)
                agent.observe(obs, reward, done, False)
    facts = agent.get_statistics(), agent.backend, agent.batched_envs(2)
    return repr([actions, weights(agent).tolist(), facts])


def values_to_try(name, parameter):
    if name in OTHER_VALUES | PAIRS:
        return PAIRS.get(name) or [OTHER_VALUES[name]]
    kind = str(parameter.annotation) if parameter else "bool" if name in OF_DQN else ""
    if "bool" in kind or name == "hindsight":
        return ["no", "yes"]
    return [".3"] if "float" in kind or "epsilon" in name else ["an object"]


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(name, Cue) for name in AGENTS] + [(name, Dial) for name in ("a3c", "acer", "dqn", "impala")],
)
def test_each_setting_changes_the_run_or_is_refused(algorithm, env):
    declared = {**inspect.signature(AGENTS[algorithm]).parameters}
    declared |= {k: x for k, x in inspect.signature(make_agent).parameters.items() if x.kind == 3}
    declared |= dict.fromkeys(OF_DQN) if algorithm == "dqn" else {}
    base = {"hidden_sizes": [8], **QUICK.get(algorithm, {})}
    if env is Dial:
        base.pop("final_exploration_steps", None)
    usual, idle = outcome(algorithm, env, base), []
    assert outcome(algorithm, env, base) == usual
    for name, parameter in declared.items():
        outcomes = set()
        for value in (values := values_to_try(name, None if "epsilon" in name else parameter)):
            try:
                outcomes.add(outcome(algorithm, env, base | {name: value}))
            except (ValueError, TypeError) as error:
                outcomes.add(f"refused {value}")
                assert any(x.lower() in str(error).lower() for x in (name, str(value))), name
        if len(outcomes | ({usual} if len(values) == 1 else set())) < 2:
            idle.append(name)
    assert idle == []


@pytest.mark.parametrize("word", ["no", "off", "false", "False", 0])
def test_a_word_for_off_turns_a_switch_off(word):
    agent = Learner("dqn", Cue, dueling=word, double=word, recurrent=word).agent
    assert (agent.double, agent.recurrent) == (False, False)
    assert weights(agent).shape == weights(Learner("dqn", Cue).agent).shape
    assert not agents.A3C(*parts(), 5, 0.9, keep_loss_scale_same=word).keep_loss_scale_same


def parts():
    agent = make_agent("a3c", Cue())
    return agent.model, agent.optimizer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"double": "maybe"}, "double is 'maybe'; use true or false"),
        ({"minibatch_size": True}, "minibatch_size is True; use a whole number"),
        ({"hidden_sizes": 64}, r"hidden_sizes is 64; give a list, such as \[64\]"),
        ({"soft_update_tau": 0.5}, "soft_update_tau would have no effect"),
        ({"hidden_sizes": [65536] * 9}, r"takes [\d,.]+ GB, but there are [\d,.]+ GB"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Learner("dqn", Cue, **settings)


@pytest.mark.parametrize("name", ["start_epsilon", "final_epsilon", "final_exploration_steps"])
def test_epsilon_is_refused_for_box_actions(name):
    with pytest.raises(ValueError, match=f"{name} would have no effect, since Box"):
        make_agent("dqn", Dial(), **{name: 1})


def widths(agent):
    return [x.out_features for x in agent.model if isinstance(x, torch.nn.Linear)]


@pytest.mark.parametrize("algorithm", ["a3c", "acer", "n-step-q"])
def test_hidden_sizes_shape_an_image_network(algorithm):
    assert widths(Learner(algorithm, Catch, hidden_sizes=[32, 8]).agent) == [32, 8]
    assert widths(Learner(algorithm, Catch).agent) == [256]


@pytest.mark.parametrize("algorithm", ["a3c", "impala"])
def test_atari_keeps_its_preset_whatever_else_is_set(algorithm):
    plain = {"centre_input": False} if algorithm == "impala" else {}  # It saves random play.
    changed = {"hidden_sizes": [32, 8], "recurrent": False, "v_loss_coef": 0.25}
    usual, agent = (Learner(algorithm, "Pong", **plain, **x).agent for x in ({}, changed))
    assert (widths(agent), agent.v_loss_coef) == ([32, 8], 0.25)
    assert agent.max_grad_norm == usual.max_grad_norm == 40
    remembering = Learner(algorithm, "Pong", **plain, recurrent=True)
    assert (remembering.agent.recurrent, remembering.agent.max_grad_norm) == (True, 40)
    assert remembering.predict(np.zeros((4, 84, 84), np.uint8)) in range(6)


@pytest.mark.parametrize("algorithm", ["ppo", "acer", "dqn"])
def test_atari_is_centred_by_default_and_a_learners_rate_stays(algorithm, tmp_path):
    settings = {"hidden_sizes": [8], "recurrent": True, "max_episode_len": 5, "backend": "torch"}
    learner = Learner(algorithm, "Pong", outdir=tmp_path, **settings)
    first = learner.agent.optimizer.defaults["lr"]
    learner.learn(5, mode="in-process", eval_interval=100, verbose=False)
    assert learner.agent.optimizer.param_groups[0]["lr"] == first
    loaded = Learner.load(tmp_path).agent
    (background,) = [x for name, x in loaded.model.named_buffers() if name.endswith(".mean")]
    assert (background.shape, background[42, 42], loaded.recurrent) == ((84, 84), 87, True)


def test_the_papers_ppo_lets_its_clip_fall_with_its_rate(tmp_path):
    learner = Learner("ppo", "Pong", preset="paper", outdir=tmp_path, backend="torch")
    seen = []
    options = {"mode": "in-process", "eval_interval": 100, "verbose": False}
    learner.learn(3, hooks=[lambda env, agent, step: seen.append(agent.clip_eps)], **options)
    assert seen == pytest.approx([0.1, 0.05, 0])


@pytest.mark.parametrize(("algorithm", "name"), [("a3c", "beta"), ("ppo", "entropy_coef")])
def test_what_falls_by_a_preset_is_not_taken_for_a_users_hook(algorithm, name, tmp_path, caplog):
    learner = Learner(algorithm, "Pong", anneal=True, outdir=tmp_path, backend="torch")
    learner.learn(3, mode="in-process", eval_interval=100, verbose=False)
    assert getattr(learner.agent, name) == 0
    assert config_of_save(tmp_path / "3_finish")["agent"]["anneal"]
    assert "Hooks changed" not in caplog.text


def rates(folder):
    return [row["learning_rate"] for row in read_table(folder / "progress.csv")]


RUNNING = {"workers": 1, "eval_episodes": 1, "verbose": False}


@pytest.mark.parametrize("outdir", [None, "new"])
def test_a_rate_given_on_load_is_the_one_that_trains(tmp_path, outdir):
    Learner("a3c", Cue, outdir=tmp_path / "run").learn(100, **RUNNING)
    learner = Learner.load(tmp_path / "run", Cue, lr=1e-5, outdir=outdir and tmp_path / outdir)
    learner.learn(100, **RUNNING)
    assert rates(learner.outdir)[-1] == 1e-5
    Learner.load(learner.outdir, Cue).learn(100, **RUNNING)
    assert rates(learner.outdir)[-1] == 1e-5


class Halve(Callback):
    def on_run_start(self, run):
        if not run.step:
            run.agent.optimizer.param_groups[0]["lr"] /= 2
            run.agent.beta /= 2


def test_a_resume_takes_what_the_caller_changed_and_keeps_the_rest(tmp_path):
    def go_on(steps, **settings):
        agent = make_agent("a3c", Cue(), **settings)
        train(tmp_path, agent=agent, steps=steps, processes=1, callbacks=[Halve()], resume=True)
        return agent.optimizer.param_groups[0]["lr"], agent.beta, agent.gamma

    assert go_on(50, lr=0.01, beta=0.2, gamma=0.5) == (0.005, 0.1, 0.5)
    assert go_on(100, lr=0.01, beta=0.2) == (0.005, 0.1, 0.5)
    assert go_on(150, lr=0.002, beta=0.2) == (0.002, 0.1, 0.5)
    assert go_on(200, beta=0.3, gamma=0.8) == (0.002, 0.3, 0.8)


def test_a_setting_that_lives_in_the_weights_cannot_change_on_load(tmp_path):
    Learner("dqn", Cue, c51=(0, 10)).save(tmp_path / "policy")
    Learner.load(tmp_path / "policy", c51=(0, 10))
    with pytest.raises(ValueError, match="c51 is part of the saved weights"):
        Learner.load(tmp_path / "policy", c51=(0, 20))


def test_none_survives_in_a_run_and_a_policy(tmp_path):
    learner = Learner("acer", Cue, truncation_threshold=None, outdir=tmp_path / "run")
    learner.learn(20, **RUNNING)
    learner.save(tmp_path / "policy")
    for name in ("run", "policy"):
        assert Learner.load(tmp_path / name, Cue).agent.truncation_threshold is None


def test_a_run_in_process_refuses_workers():
    with pytest.raises(ValueError, match="workers is 4, but mode in-process"):
        Learner("a3c", Cue).learn(10, mode="in-process", workers=4)


def test_a_table_of_settings_is_converted_too(tmp_path):
    record_demonstrations(Cue(), lambda obs: obs.argmax(), 1, tmp_path / "shown.npz")
    table = json.loads('{"margin": ".5", "pretrain_updates": "1e2"}')
    agent = Learner("dqn", Cue, demonstrations=tmp_path / "shown.npz", imitation=table).agent
    assert (agent.imitation.margin, agent.imitation.pretrain_updates) == (0.5, 100)
