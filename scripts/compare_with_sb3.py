"""Check that asyncrl and Stable-Baselines3 make the same PPO updates from the same batch.

Run `scripts/bench --help` once to install it, then `scripts/run scripts/compare_with_sb3.py`.
Stable-Baselines3 plays the batch. asyncrl gets its first weights, its steps and its shuffles.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch import nn

PEER_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"
STEPS, EPOCHS, LR, TOLERANCE = 128, 5, 3e-3, 1e-3
# It standardises each minibatch's advantages, and asyncrl a whole batch's, so that needs the two
# to be one. The env, the minibatch's size, and whether to standardise:
CASES = [
    (env, size, size == STEPS) for env in ("CartPole-v1", "Pendulum-v1") for size in (32, STEPS)
]


def run_peer(env_id: str, size: int, standardize: bool) -> dict[str, Any]:
    import stable_baselines3 as sb3

    steps, shuffles = [], [np.random.default_rng(i).permutation(STEPS) for i in range(EPOCHS)]

    def note(local: dict[str, Any], _: Any) -> bool:
        (info,), (ended,) = local["infos"], local["dones"]
        reset = info["TimeLimit.truncated"]
        after = info.get("terminal_observation", local["new_obs"][0].copy())
        result = after, local["rewards"].item(), ended and not reset, reset
        steps.append((model._last_obs[0].copy(), local["actions"][0].copy(), result))
        return True

    env = gym.make(env_id, max_episode_steps=20)
    options = {"ent_coef": 0.05, "clip_range": 0.05, "normalize_advantage": standardize}
    model = sb3.PPO("MlpPolicy", env, LR, STEPS, size, EPOCHS, seed=0, **options)
    before = {name: x.clone() for name, x in model.policy.state_dict().items()}
    with mock.patch("numpy.random.permutation", side_effect=shuffles):
        model.learn(STEPS, note)
    clipped = model.logger.name_to_value["train/clip_fraction"]
    states = {"before": before, "after": model.policy.state_dict()}
    return {**states, "steps": steps, "shuffles": shuffles, "clipped": float(clipped)}


def as_own_model(state: dict[str, torch.Tensor]) -> nn.Module:
    from asyncrl import policies
    from asyncrl.nn import Branched

    def linear(name: str) -> nn.Module:
        layer = nn.Linear(*reversed(state[f"{name}.weight"].shape))
        layer.load_state_dict({key: state[f"{name}.{key}"] for key in ("weight", "bias")})
        return layer

    def tower(body: str, last: str) -> nn.Sequential:
        first, second = (linear(f"mlp_extractor.{body}.{i}") for i in (0, 2))
        return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), linear(last))

    head: nn.Module = policies.SoftmaxCategoricalHead()
    if "log_std" in state:
        head = policies.GaussianHeadWithStateIndependentCovariance(
            len(state["log_std"]), "diagonal", lambda x: torch.exp(2 * x)
        )
        head.load_state_dict({"var_param": state["log_std"]})
    return Branched(tower("policy_net", "action_net").append(head), tower("value_net", "value_net"))


def difference(peer: dict[str, Any], size: int, standardize: bool, backend: Any) -> float:
    """Between the two libraries' changes of the weights, relative to the change."""
    from asyncrl import agents, optimizers

    model = as_own_model(peer["before"])
    agent = agents.PPO(
        model,
        optimizers.SharedAdam(model.parameters(), lr=LR, eps=1e-5),
        value_func_coef=0.5,
        entropy_coef=0.05,
        update_interval=STEPS,
        minibatch_size=size,
        epochs=EPOCHS,
        clip_eps=0.05,
        standardize_advantages=standardize,
        max_grad_norm=0.5,
        backend=backend,
    )
    with mock.patch("numpy.random.permutation", side_effect=peer["shuffles"]):
        for obs, action, result in peer["steps"]:
            agent.act(obs)
            agent._actions[-1] = action
            agent.observe(*result)
    models = model, as_own_model(peer["before"]), as_own_model(peer["after"])
    own, before, after = (torch.cat([p.flatten() for p in x.parameters()]) for x in models)
    return ((own - after).norm() / (after - before).norm()).item()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "peer.pickle")
        subprocess.run([PEER_PYTHON, __file__, path], check=True)
        peers = pickle.loads(path.read_bytes())
    worst = 0.0
    for (env, size, standardize), peer in zip(CASES, peers, strict=True):
        for backend in ("compiled", "torch"):
            worst = max(worst, found := difference(peer, size, standardize, backend))
            print(f"{env}, minibatches of {size}, {peer['clipped']:.0%} clipped,", end=" ")
            print(f"{backend}: {found:.1e}")
    if not worst < TOLERANCE:
        sys.exit(f"The updates differ by {worst:.1e} of their size.")


if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[1]).write_bytes(pickle.dumps([run_peer(*case) for case in CASES]))
    else:
        main()
