"""Settings that other settings, or the env, would leave without any effect."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

EPSILONS = ("start_epsilon", "final_epsilon", "final_exploration_steps")
_OF_REPLAY = ("replay_capacity", "num_steps", "prioritized")


def unused_settings(algorithm: str, actions: Any, settings: Mapping[str, Any]) -> dict[str, str]:
    """Each with the reason. `settings` are the user's, and converted."""
    get, is_box = settings.get, isinstance(actions, spaces.Box)
    cases: dict[str, list[tuple[Any, tuple[str, ...], str]]] = {
        "dqn": [
            (is_box, EPSILONS, "Box actions are explored with noise"),
            (is_box and get("eval_epsilon"), ("eval_epsilon",), "it is for Discrete actions"),
            (get("explorer"), EPSILONS, "an explorer is given"),
            (get("replay_buffer") is not None, _OF_REPLAY, "a replay_buffer is given"),
            (get("c51"), ("clip_delta",), "c51 has a loss of its own"),
            (get("demonstrations") is None, ("imitation",), "there are no demonstrations"),
            (
                get("target_update_method") != "soft",
                ("soft_update_tau",),
                "target_update_method is not 'soft'",
            ),
            (
                not (get("memory") or get("recurrent")),
                ("episodic_update_len",),
                "the network has no memory",
            ),
        ],
        "impala": [(get("trace_lambda", not is_box) == 0, ("c_bar",), "trace_lambda is 0")],
        "acer": [
            (
                get("use_trust_region") is False,
                ("trust_region_alpha", "trust_region_delta"),
                "use_trust_region is off",
            ),
            (get("n_times_replay") == 0, ("replay_start_size",), "n_times_replay is 0"),
        ],
    }
    return {
        name: reason
        for holds, names, reason in cases.get(algorithm, [])
        for name in names
        if holds and get(name) is not None
    }
