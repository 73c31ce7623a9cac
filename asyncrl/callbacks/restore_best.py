"""Ending a run with its best weights in the agent."""

import copy
import math
from typing import Any, Literal

from torch import nn

from asyncrl.agents import Agent
from asyncrl.callbacks.callback import Callback
from asyncrl.callbacks.records import Episode, Run
from asyncrl.checks import one_of, whole_number
from asyncrl.storage.folders import locate_folder
from asyncrl.storage.saved_agent import read_manifest, read_state, was_deterministic


class RestoreBest(Callback):
    """Give the agent the run's best weights, from any of its calls, unless it was cut short.

    The optimizer and the counts stay as they are. The last save keeps the last weights, so a
    resume goes on from those.

    Args:
        by: "evaluation" takes those in best/. "training" takes those of the moment when the mean
            score of the last `window` episodes was highest, and saves them in best_training/.
    """

    def __init__(
        self, by: Literal["evaluation", "training"] = "evaluation", *, window: int = 100
    ) -> None:
        self.by = one_of("by", by, "evaluation", "training")
        self.window = whole_number("window", window)

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        if self.by != "training":
            return
        recent = run.saved.setdefault("recent", [])
        recent.append(episode.score)
        del recent[: -self.window]
        mean = sum(recent) / len(recent)
        is_best = math.isfinite(mean) and mean > run.saved.get("score", -math.inf)
        if is_best and len(recent) == self.window:
            weights = {name: x.state_dict() for name, x in _networks(run.agent).items()}
            run.saved.update(score=mean, step=run.step, weights=copy.deepcopy(weights))

    def on_run_end(self, run: Run) -> None:
        if run.cut_short:
            return
        best = run.saved if self.by == "training" else _best_evaluated(run)
        if "weights" not in best:
            lack = f"{self.window} episodes" if self.by == "training" else "an evaluation"
            run.logger.warning("The last weights are kept: the run has not had %s.", lack)
            return
        for name, network in _networks(run.agent).items():
            network.load_state_dict(best["weights"][name])
        run.agent.found_deterministic = best.get("deterministic", run.agent.found_deterministic)
        run.agent.forget_rollout()
        if self.by == "training":
            run.agent.save(run.outdir / "best_training")
        message = "Restored the weights of step %s, whose mean %s score was %.5g."
        run.logger.info(message, f"{best['step']:,}", self.by, best["score"])

    def check_run(self, evaluates: bool, saves_best: bool) -> None:
        if self.by == "evaluation" and not (evaluates and saves_best):
            remedy = "Set eval_interval or eval_seconds"
            if evaluates:
                remedy = "Leave save_best_so_far_agent on"
            raise ValueError(
                f"RestoreBest has by='evaluation', but the run would write no best/. {remedy}, "
                "or use by='training'."
            )


def _best_evaluated(run: Run) -> dict[str, Any]:
    folder = locate_folder(run.outdir / "best")
    if not (manifest := read_manifest(folder)):
        return {}
    weights = {name: read_state(folder / f"{name}.pt") for name in _networks(run.agent)}
    return manifest | {"weights": weights, "deterministic": was_deterministic(manifest)}


def _networks(agent: Agent) -> dict[str, nn.Module]:
    parts = {name: x for name, x in agent.saved_parts().items() if name not in agent.optional_parts}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
