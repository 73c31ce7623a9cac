"""Settings that other settings, or the env, would leave without any effect."""

from collections.abc import Mapping
from typing import Any

EPSILONS = ("start_epsilon", "final_epsilon", "final_exploration_steps")
_WITH_EPSILON = ("epsilon-greedy", "parameter-noise")
_OF_REPLAY = ("replay_capacity", "num_steps", "prioritized", "betasteps")
_OF_THE_NETWORK = ("hidden_sizes", "encoder", "dueling", "c51", "memory")


def unused_settings(algorithm: str, is_box: bool, settings: Mapping[str, Any]) -> dict[str, str]:
    """Each with the reason. `settings` are the user's, and converted."""
    get, explorer = settings.get, settings.get("explorer")
    has_model = get("model") is not None
    has_memory = get("memory") or get("recurrent") or has_model
    is_prioritized = get("prioritized", get("demonstrations") is not None)
    cases: list[tuple[Any, Any, str]] = [
        (has_model, [name for name in _OF_THE_NETWORK if get(name)], "a model is given"),
        (get("replay_buffer") is not None, _OF_REPLAY, "a replay_buffer is given"),
    ]
    if algorithm == "dqn":
        cases += [
            (is_box, EPSILONS, "Box actions are explored with noise"),
            (is_box and get("eval_epsilon"), ["eval_epsilon"], "it is for Discrete actions"),
            (explorer not in (None, *_WITH_EPSILON), EPSILONS, "another explorer is given"),
            (get("noisy_net_sigma") and not explorer, EPSILONS, "noisy layers explore"),
            (explorer != "boltzmann", ["temperature"], "the explorer is not 'boltzmann'"),
            (not is_prioritized, ["betasteps"], "replay is not prioritized"),
            (get("c51"), ["clip_delta"], "c51 has a loss of its own"),
            (get("demonstrations") is None, ["imitation"], "there are no demonstrations"),
            (get("target_update_method") != "soft", ["soft_update_tau"], "target updates are hard"),
            (not has_memory, ["episodic_update_len"], "the network has no memory"),
        ]
    if algorithm == "ppo":
        cases += [(not has_memory, ["max_recurrent_sequence_len"], "the network has no memory")]
    if algorithm == "impala":
        cases += [(get("trace_lambda") == 0, ["c_bar"], "trace_lambda is 0")]
    return {x: why for holds, names, why in cases for x in names if holds and get(x) is not None}
