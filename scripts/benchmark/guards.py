"""What the guards cost, as a share of a run's CPU time.

Two runs differ by more than the guards do, so this accounts for one run instead. Everything
but stepping the env, the agent and the hooks is charged to the guards, this script's own timers
included, which makes it an upper bound.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from typing import Any

from main_job import make_agent_and_hooks, make_env

from asyncrl.episodes import Player
from asyncrl.experiments import train_agent_async
from asyncrl.experiments.shared.hyperparameters import SettingsView

WORKERS, STEPS = 2, 40_000
CHECKPOINT_SECONDS = 10  # 30 times as often as by default.


def main() -> None:
    useful, guarding, first_clock = [0.0], [0.0], []
    totals = multiprocessing.RawArray("d", 2 * WORKERS)

    def timed(account: list[float], function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **options)
            account[0] += time.perf_counter() - start
            return result

        return call

    def keep_accounts(env: Any, agent: Any, step: int) -> None:
        if not first_clock:
            first_clock.append(time.perf_counter())
            useful[0] = guarding[0] = 0.0
        totals[2 * agent.process_idx] = time.perf_counter() - first_clock[0]
        totals[2 * agent.process_idx + 1] = useful[0] - guarding[0]

    agent, hooks = make_agent_and_hooks(STEPS)
    agent.act, agent.observe = timed(useful, agent.act), timed(useful, agent.observe)
    Player.step, Player.reset = timed(useful, Player.step), timed(useful, Player.reset)
    SettingsView.exchange = timed(useful, SettingsView.exchange)  # Serves the hooks.
    agent._note_update = timed(guarding, agent._note_update)
    agent.prepare_for_workers()
    with tempfile.TemporaryDirectory() as outdir:
        start = time.process_time()
        train_agent_async(
            outdir,
            WORKERS,
            make_env,
            agent=agent,
            steps=STEPS,
            eval_interval=None,
            checkpoint_seconds=CHECKPOINT_SECONDS,
            global_step_hooks=[*(timed(useful, hook) for hook in hooks), keep_accounts],
        )
        supervisor = time.process_time() - start
    total = sum(totals[::2])
    loop = total - sum(totals[1::2])
    print(f"Worker loop, heartbeats and NaN checks: {loop / total:.1%} of the workers' time")
    print(f"Supervisor, with start-up and checkpoints: {supervisor / total:.1%}")
    print(f"Guards, at most: {(loop + supervisor) / total:.1%}\n")


if __name__ == "__main__":
    main()
