"""Check that asyncrl and PFRL 0.4.0 make the same updates from the same rollouts.

Run `scripts/bench` once to install PFRL, then `scripts/run scripts/compare_with_pfrl.py`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

PEER_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"
OPTIONS = [{}, {"keep_loss_scale_same": True}, {"normalize_grad_by_t_max": True, "beta": 0.1}]


def make_agent(library: Any, **options: Any) -> Any:
    policy = nn.Sequential(nn.Linear(256, 4), library.policies.SoftmaxCategoricalHead())
    model = nn.Sequential(
        *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(2592, 256), nn.ReLU(), library.nn.Branched(policy, nn.Linear(256, 1))),
    )
    optimizer = library.optimizers.SharedRMSpropEpsInsideSqrt(model.parameters(), 7e-4, 0.99, 0.1)
    for tensor in [*model.parameters(), *(x["square_avg"] for x in optimizer.state.values())]:
        tensor.share_memory_()
    return library.agents.A3C(model, optimizer, 5, 0.99, max_grad_norm=40, **options)


def play(agent: Any) -> list[int]:
    rng = np.random.default_rng(0)
    frames, actions = rng.random((61, 4, 84, 84), np.float32), []
    for t in range(60):
        actions.append(int(agent.act(frames[t])))
        agent.observe(frames[t + 1], float(rng.integers(-1, 2)), t % 17 == 16, t % 13 == 12)
    return actions


def replay_in_pfrl(folder: Path) -> None:
    import pfrl

    options, actions = json.loads((folder / "rollouts.json").read_text())
    agent = make_agent(pfrl, **options)
    for model in (agent.model, agent.shared_model):
        model.load_state_dict(torch.load(folder / "before/model.pt"))
    torch.distributions.Categorical.sample = lambda *_: torch.tensor([actions.pop(0)])
    play(agent)
    agent.save(folder / "pfrl")


def compare(backend: str, options: dict[str, Any], folder: Path) -> float:
    """The distance between the two results, as a share of how far the weights moved."""
    import asyncrl

    def weights() -> torch.Tensor:
        return torch.cat([p.detach().flatten() for p in agent.model.parameters()])

    asyncrl.utils.set_random_seed(0)
    agent = make_agent(asyncrl, backend=backend, **options)
    agent.save(folder / "before")
    before = weights()
    (folder / "rollouts.json").write_text(json.dumps([options, play(agent)]))
    ours = weights()
    subprocess.run([PEER_PYTHON, __file__, folder], check=True)
    agent.load(folder / "pfrl")
    return float((weights() - ours).norm() / (ours - before).norm())


def main() -> None:
    worst = 0.0
    for backend in ("compiled", "torch"):
        for options in OPTIONS:
            with tempfile.TemporaryDirectory() as folder:
                worst = max(worst, error := compare(backend, options, Path(folder)))
            print(f"{backend} {options}: relative difference {error:.1e}")
    sys.exit(0 if worst < 1e-3 else "The updates differ.")


if __name__ == "__main__":
    replay_in_pfrl(Path(sys.argv[1])) if len(sys.argv) > 1 else main()
