import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import make_agent, mlp, play, weights

from asyncrl.agents import A3C
from asyncrl.experiments import saved_metadata
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(tmp_path):
    agent = make_agent()
    play(agent, 10)
    agent.metadata["game"] = "Cue"
    agent.save(tmp_path / "agent")
    return agent, tmp_path / "agent"


def test_a_save_comes_back_on_either_backend(saved, backend):
    original, folder = saved
    agent = make_agent(backend=backend)
    play(agent, 3)
    agent.load(folder)
    assert torch.equal(weights(agent), weights(original))
    states = [x.optimizer.state_dict()["state"] for x in (agent, original)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert all(x.is_shared() for state in states[0].values() for x in state.values())
    assert agent.metadata == saved_metadata(folder) == {"game": "Cue"}


def test_files_hold_only_contiguous_tensors_and_plain_values(tmp_path):
    agent = make_agent()
    agent.optimizer.param_groups[0]["lr"] = np.float64(0.25)
    (tmp_path / "notes.txt").write_text("mine")
    agent.save(tmp_path)
    for tensor in torch.load(tmp_path / "model.pt", weights_only=True).values():
        assert tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert torch.load(tmp_path / "optimizer.pt", weights_only=True)["param_groups"][0]["lr"] == 0.25
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_non_finite_weights_never_replace_a_save(saved):
    agent, folder = saved
    good = (folder / "model.pt").read_bytes()
    agent.model[0].bias.data[0] = np.nan
    with pytest.raises(FloatingPointError, match=r"model\.0\.bias"):
        agent.save(folder)
    assert (folder / "model.pt").read_bytes() == good


def test_a_save_by_pfrl_loads_and_trains_on(backend):
    model = mlp(width=4)
    agent = A3C(model, SharedRMSpropEpsInsideSqrt(model.parameters()), 5, 0.9, backend=backend)
    agent.load(FIXTURES / "pfrl-0.4.0")
    expected = json.loads((FIXTURES / "pfrl-0.4.0/expected.json").read_text())
    assert model(torch.ones(1, 2))[1].item() == pytest.approx(expected["value"])
    state = agent.optimizer.state[model[0].weight]
    assert state["square_avg"].sum().item() == pytest.approx(expected["square_avg"])
    play(agent, 5)
    assert state["step"] == expected["updates"] + 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def truncate(path):
    path.write_bytes(path.read_bytes()[:500])


def swap_optimizer(folder):
    state = SharedRMSpropEpsInsideSqrt(mlp().parameters()).state_dict()
    torch.save(state, folder / "optimizer.pt")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: truncate(d / "model.pt"), r"model\.pt: it is truncated"),
        (lambda d: truncate(d / "optimizer.pt"), r"optimizer\.pt: it is truncated"),
        (lambda d: (d / "optimizer.pt").unlink(), r"optimizer\.pt: No such file"),
        (lambda d: make_agent(mlp(2, 6)).save(d), r"model\.pt does not fit.*\[6, 16\], not \[2"),
        (lambda d: torch.save(Trap(d / "ran"), d / "model.pt"), r"model\.pt: .* more than tensors"),
        (swap_optimizer, r"optimizer\.pt does not fit.*exp_avg"),
        (lambda d: (d / "manifest.json").write_text("{"), r"manifest\.json"),
        (lambda d: (d / "manifest.json").write_text('{"format": 2}'), "upgrade asyncrl"),
        (
            lambda d: (d / "manifest.json").write_text('{"format": 1, "score": "n/a"}'),
            "score 'n/a'",
        ),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_save_is_named_and_changes_nothing(saved, spoil, message):
    folder, agent = saved[1], make_agent()
    before = weights(agent)
    spoil(folder)
    with pytest.raises(ValueError, match=message):
        agent.load(folder)
    assert torch.equal(weights(agent), before)
    assert not (folder / "ran").exists()
