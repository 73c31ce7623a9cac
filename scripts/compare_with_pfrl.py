"""Check that asyncrl and PFRL 0.4.0 make the same updates from the same rollouts.

Run `scripts/bench --help` once to install PFRL, then `scripts/run scripts/compare_with_pfrl.py`.
Both get the same weights, actions and replayed windows or batches.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

PEER_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"
TIGHT = {"trust_region_delta": 0.02, "truncation_threshold": 1}  # So that both come into play.
CASES: list[tuple[str, dict[str, Any]]] = [
    ("A3C", {}),
    ("A3C", {"keep_loss_scale_same": True}),
    ("A3C", {"normalize_grad_by_t_max": True, "beta": 0.1}),
    ("A3C", {"recurrent": True}),
    ("A3C Gaussian", {}),
    ("ACER", {}),
    ("ACER", TIGHT),
    ("ACER", {**TIGHT, "recurrent": True, "use_Q_opc": True}),
    ("ACER", {"use_trust_region": False, "truncation_threshold": None}),
    ("ACER Gaussian", TIGHT),
    ("ACER Gaussian", {"use_Q_opc": True, "normalize_loss_by_steps": False}),
    ("DQN", {}),
    ("DQN", {"clip_delta": False, "batch_accumulator": "sum", "max_grad_norm": 1}),
    ("DoubleDQN", {"num_steps": 3, "target_update_method": "soft", "update_interval": 2}),
    ("CategoricalDQN", {}),
    ("CategoricalDoubleDQN", {"num_steps": 2}),
    ("DQN NAF", {"n_times_update": 2}),
]


def make_dqn(library: Any, kind: str, num_steps: int = 1, **options: Any) -> Any:
    functions, rng = library.q_functions, np.random.default_rng(0)
    if kind.endswith("NAF"):
        box = gymnasium.spaces.Box(-1, 2, (3,))
        model = functions.FCQuadraticStateQFunction(6, 3, 32, 2, box)
    elif kind.startswith("Categorical"):
        model = functions.DistributionalFCStateQFunctionWithDiscreteAction(6, 4, 11, -2, 3, 32, 2)
    else:
        model = functions.FCStateQFunctionWithDiscreteAction(6, 4, 32, 2)

    def random_action() -> Any:
        return rng.random(3, np.float32) if kind.endswith("NAF") else int(rng.integers(4))

    return getattr(library.agents, kind.split()[0])(
        model,
        torch.optim.Adam(model.parameters(), eps=0.01),
        library.replay_buffers.ReplayBuffer(1000, num_steps),
        0.9,
        library.explorers.ConstantEpsilonGreedy(1, random_action),
        replay_start_size=10,
        minibatch_size=8,
        target_update_interval=6,
        phi=lambda frames: frames[0, 0, :6],
        **options,
    )


def make_agent(library: Any, kind: str, **options: Any) -> Any:
    def head(outputs: int, *more: nn.Module) -> nn.Module:
        return nn.Sequential(nn.Linear(256, outputs), *more)

    if "DQN" in kind:
        return make_dqn(library, kind, **options)
    acer, policies = library.agents.acer, library.policies
    if kind.endswith("Gaussian"):
        pi = head(4, policies.GaussianHeadWithDiagonalCovariance())
    else:
        pi = head(4, policies.SoftmaxCategoricalHead())
    if kind.startswith("A3C"):
        last = library.nn.Branched(pi, head(1))
    elif kind == "ACER":
        last = acer.ACERDiscreteActionHead(
            pi, head(4, library.q_functions.DiscreteActionValueHead())
        )
    else:
        advantage = nn.Sequential(library.nn.ConcatObsAndAction(), nn.Linear(258, 1))
        last = acer.ACERContinuousActionHead(pi, head(1), advantage)
    body = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
    layers = [*body, nn.Linear(2592, 256), nn.ReLU()]
    if options.get("recurrent"):
        model = library.nn.RecurrentSequential(*layers, nn.LSTM(256, 256), last)
    else:
        model = nn.Sequential(*layers, last)
    optimizer = library.optimizers.SharedRMSpropEpsInsideSqrt(model.parameters(), 7e-4, 0.99, 0.1)
    for tensor in [*model.parameters(), *(x["square_avg"] for x in optimizer.state.values())]:
        tensor.share_memory_()
    if kind.startswith("A3C"):
        return library.agents.A3C(model, optimizer, 5, 0.99, max_grad_norm=40, **options)
    replay = {"n_times_replay": 2, "replay_start_size": 10, "max_grad_norm": 40}
    buffer = library.replay_buffers.EpisodicReplayBuffer(1000)
    return acer.ACER(model, optimizer, 5, 0.99, buffer, **replay, **options)


def play(agent: Any) -> list[Any]:
    rng = np.random.default_rng(0)
    frames, actions = rng.random((41, 4, 84, 84), np.float32), []
    for t in range(40):
        actions.append(np.asarray(agent.act(frames[t])).tolist())
        agent.observe(frames[t + 1], float(rng.integers(-1, 2)), t % 17 == 16, t % 13 == 12)
    return actions


def fixed_sample(normal: Any, *_: Any) -> torch.Tensor:
    """Stands in for the samples that ACER draws inside its update."""
    return (normal.loc + 0.7 * normal.scale).detach()


def run_pfrl(folder: Path) -> None:
    import pfrl

    for case in sorted(folder.iterdir()):
        kind, options, actions, windows = json.loads((case / "rollouts.json").read_text())
        agent = make_agent(pfrl, kind, **options)
        for name in ("model", "target_model", "shared_model", "shared_average_model"):
            if hasattr(agent, name):
                getattr(agent, name).load_state_dict(torch.load(case / "before/model.pt"))
        if "DQN" in kind:
            repeat_batches(agent.replay_buffer, windows)
        else:
            repeat_choices(agent, actions, windows)
        play(agent)
        agent.save(case / "pfrl")


def repeat_batches(buffer: Any, batches: list[list[int]]) -> None:
    buffer.sample = lambda _: [buffer.memory[serial - 1] for serial in batches.pop(0)]


def repeat_choices(agent: Any, actions: list[Any], windows: list[list[int]]) -> None:
    """Make a PFRL agent take these actions, and replay these windows."""
    kinds = torch.distributions.Categorical, torch.distributions.Normal
    act = agent.act

    def act_as_told(obs: Any) -> Any:
        for kind in kinds:
            kind.sample = lambda *_: torch.tensor([actions.pop(0)])
        action = act(obs)
        kinds[1].sample = fixed_sample
        return action

    def sample_episodes(*_: Any) -> list[Any]:
        episode, start, stop = windows.pop(0)
        return [agent.replay_buffer.episodic_memory[episode][start:stop]]

    agent.act = act_as_told
    if hasattr(agent, "replay_buffer"):
        agent.replay_buffer.sample_episodes = sample_episodes


def run_asyncrl(case: Path, kind: str, options: dict[str, Any], backend: str) -> Any:
    import asyncrl

    def sample_window(max_len: int) -> Any:
        episodes = agent.replay_buffer.episodes
        episode = int(np.random.randint(len(episodes)))
        start = int(np.random.randint(len(episodes[episode])))
        windows.append([episode, start, min(start + max_len, len(episodes[episode]))])
        return episodes[episode].window(*windows[-1][1:])

    def draw(store: Any, n: int, lost: None) -> Any:
        windows.append(np.random.randint(*store.span(), n).tolist())
        return np.array(windows[-1])

    asyncrl.utils.set_random_seed(0)
    agent, windows = make_agent(asyncrl, kind, backend=backend, **options), []
    if kind.startswith("ACER"):
        agent.replay_buffer.sample_window = sample_window
    elif "DQN" in kind:
        agent.replay_buffer._draw = draw
    agent.save(case / "before")
    (case / "rollouts.json").write_text(json.dumps([kind, options, play(agent), windows]))
    return agent


def main(folder: Path) -> None:
    """Prints the distance between the two results, as a share of how far the weights moved."""
    torch.distributions.Normal.sample = fixed_sample
    runs = []
    for kind, options in CASES:
        for backend in ["torch"] if kind == "ACER Gaussian" else ["compiled", "torch"]:
            case = folder / str(len(runs))
            runs.append((f"{kind} {options}", case, run_asyncrl(case, kind, options, backend)))
    subprocess.run([PEER_PYTHON, "-W", "ignore", __file__, folder], check=True)
    errors = []
    for label, case, agent in runs:
        weights = []
        for save in (None, "before", "pfrl"):
            if save:
                agent.load(case / save)
            weights.append(torch.cat([p.detach().flatten() for p in agent.model.parameters()]))
        ours, before, theirs = weights
        errors.append(float((theirs - ours).norm() / (ours - before).norm()))
        print(f"{errors[-1]:.1e}  {agent.backend:8}  {label}")
    sys.exit(0 if all(error < 1e-3 for error in errors) else "The updates differ.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        run_pfrl(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
