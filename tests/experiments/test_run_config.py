"""One declaration of a setting serves keywords, flags and help."""

import dataclasses
import sys

import pytest
from dqn_toys import train_dqn
from toys import make_agent, train

from asyncrl.config import RunConfig, ScriptFlags, setting
from asyncrl.experiments import train_agent_async

FIELDS = dataclasses.fields(RunConfig)


@pytest.mark.parametrize("name", [field.name for field in FIELDS])
def test_every_setting_is_checked_and_documented(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} is <class 'object'>; "):
        train(tmp_path / "run", **{name: object})
    assert f" {name}: " in train_agent_async.__doc__
    assert not (tmp_path / "run").exists()


def test_text_is_read_as_the_declared_type():
    config = RunConfig(steps="1e6", synchronous="no", eval_seconds=".5", random_seeds="[3]")
    assert (config.steps, config.synchronous, config.eval_seconds) == (10**6, False, 0.5)
    assert config.random_seeds == [3]


def test_a_keyword_that_does_not_apply_is_refused(tmp_path):
    with pytest.raises(TypeError, match="Did you mean checkpoint_seconds"):
        train(tmp_path, checkpoint_secs=5)
    with pytest.raises(TypeError, match="max_restarts is for worker processes"):
        train_dqn("in-process", tmp_path, make_agent(), max_restarts=1)


def test_a_script_inherits_the_runs_flags(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Flags(ScriptFlags):
        beta: float = setting(0.01, "the weight of the entropy bonus")
        steps: int = 500

    monkeypatch.setattr(sys, "argv", ["x", "--eval-n-runs", "1e2", "--keep_checkpoints=7"])
    flags = Flags.from_flags(Flags.parse(None))
    config = RunConfig(**flags.for_trainer())
    assert config == RunConfig(steps=500, eval_n_episodes=100, keep_checkpoints=7)
    assert Flags.from_flags(flags.as_flags()) == flags
