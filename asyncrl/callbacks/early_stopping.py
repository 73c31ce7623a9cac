"""Stopping a run that is good enough, or that gets no better."""

import math
from collections.abc import Iterable
from typing import Literal

from asyncrl.callbacks.callback import Callback, StopRun
from asyncrl.callbacks.records import Episode, Evaluation, Run
from asyncrl.checks import one_of, real_number, whole_number

_RETURN, _SUCCESS = "return", "success_rate"


class EarlyStopping(Callback):
    """End the run when a metric reaches `threshold`, or stops improving.

    Its counts go on over resumes, so a run that it ended stays so until its arguments change.

    Args:
        threshold: The value that is good enough.
        patience: Stop after this many evaluations, or windows of episodes, without a new best.
        metric: "return", "success_rate", or the key of a number in a game's last `info`.
        min_steps: Nothing is judged before this step.
        by: Judge each evaluation, or the mean of the last `window` training episodes.
            None: evaluations, if the run has any.
        min_delta: A new best must beat the old by more than this.
        mode: "min" if less is better.
    """

    def __init__(
        self,
        threshold: float | None = None,
        patience: int | None = None,
        metric: str = _RETURN,
        min_steps: int = 0,
        *,
        by: Literal["evaluation", "training"] | None = None,
        window: int = 100,
        min_delta: float = 0.0,
        mode: Literal["max", "min"] = "max",
    ) -> None:
        if threshold is None and patience is None:
            raise ValueError("EarlyStopping would never stop; give it a threshold or patience.")
        if not isinstance(metric, str) or not metric:
            raise ValueError(f"metric is {metric!r}; use 'return', 'success_rate' or an info key.")
        if threshold is not None:
            bounds = (0, 1) if metric == _SUCCESS else (-math.inf, math.inf)
            threshold = real_number("threshold", threshold, *bounds)
        self.threshold, self.metric = threshold, metric
        self.patience = None if patience is None else whole_number("patience", patience)
        self.min_steps = whole_number("min_steps", min_steps, 0)
        self.by = None if by is None else one_of("by", by, "evaluation", "training")
        self.window = whole_number("window", window)
        self.min_delta = real_number("min_delta", min_delta)
        self.mode = one_of("mode", mode, "max", "min")

    def on_run_start(self, run: Run) -> None:
        subject = [self.metric, self.mode, self._watches_training(run) and self.window]
        if run.saved.get("subject") != subject:
            run.saved.update(subject=subject, recent=[], games=0, is_reported=False)
            run.saved.update(step=-1, value=None, best=None, without_best=0)
        self._stop_if_due(run)

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        if not self._watches_training(run):
            return
        own = {_RETURN: episode.score, _SUCCESS: episode.success}
        value, recent = own.get(self.metric, episode.info.get(self.metric)), run.saved["recent"]
        recent.append(value)
        del recent[: -self.window]
        run.saved["games"] += 1
        if len(recent) == self.window:
            known = [x for x in recent if x is not None]
            count = self.window if self.metric == _SUCCESS else len(known)
            mean = sum(known) / count if known else None
            ends_window = run.saved["games"] % self.window == 0
            self._judge(run, episode.step, mean, episode.info, counts=ends_window)

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        # A resume may play an evaluation again that its checkpoint has already counted.
        if not self._watches_training(run) and evaluation.step > run.saved["step"]:
            own = {_RETURN: evaluation.mean, _SUCCESS: evaluation.stats.get(_SUCCESS)}
            value = own.get(self.metric, evaluation.info.get(self.metric))
            self._judge(run, evaluation.step, value, evaluation.info, counts=True)

    def check_run(self, evaluates: bool, saves_best: bool) -> None:
        if self.by == "evaluation" and not evaluates:
            raise ValueError(
                "EarlyStopping has by='evaluation', but the run has no evaluations. "
                "Set eval_interval or eval_seconds, or use by='training'."
            )

    def _watches_training(self, run: Run) -> bool:
        return self.by == "training" or not run.evaluates

    def _judge(
        self, run: Run, step: int, value: float | None, keys: Iterable[str], counts: bool
    ) -> None:
        """Only a value that `counts` bears on patience."""
        saved = run.saved
        if value is None and not saved["is_reported"]:
            key = "is_success" if self.metric == _SUCCESS else self.metric
            raise ValueError(
                f"metric is {self.metric!r}, but no game has ended with a number in info[{key!r}]. "
                f"Have the env report it, or use one of {[_RETURN, *sorted(keys)]}."
            )
        saved["is_reported"] = True
        if value is None or step < self.min_steps or run.stop_reason:
            return
        saved["step"], saved["value"] = step, value
        if counts:
            best = saved["best"]
            if math.isfinite(value) and (best is None or self._gain(value, best) > self.min_delta):
                saved["best"], saved["without_best"] = value, 0
            else:
                saved["without_best"] += 1
        self._stop_if_due(run)

    def _stop_if_due(self, run: Run) -> None:
        value, best, waited = run.saved["value"], run.saved["best"], run.saved["without_best"]
        if value is None or run.saved["step"] < self.min_steps:
            return
        is_training = self._watches_training(run)
        name = f"the {'training' if is_training else 'evaluation'} {self.metric}"
        threshold = self.threshold
        if threshold is not None and math.isfinite(value) and self._gain(value, threshold) >= 0:
            raise StopRun(f"{name}, {value:.5g}, has reached the threshold of {threshold:g}")
        if self.patience is not None and waited >= self.patience:
            count, unit = (
                (waited * self.window, "episode") if is_training else (waited, "evaluation")
            )
            mark = "" if best is None else f" on {best:.5g}"
            raise StopRun(f"{name} has not improved{mark} in {count:,} {unit}{'s' * (count != 1)}")

    def _gain(self, value: float, reference: float) -> float:
        return value - reference if self.mode == "max" else reference - value
