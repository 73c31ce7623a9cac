"""An agent for any Gymnasium env, with a default network and settings for small tasks."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from asyncrl.agents.fit import require_served
from asyncrl.agents.network_agent import NetworkAgent
from asyncrl.checks import one_of, real_number
from asyncrl.config.algorithms import ALGORITHMS, RECIPES
from asyncrl.errors import MisfitError
from asyncrl.nn import Recurrent, to_factorized_noisy
from asyncrl.observations import numeric_part
from asyncrl.optimizers.shared import BY_NAME
from asyncrl.presets import own_models
from asyncrl.presets.features import Features, has_images
from asyncrl.presets.networks import NetworkBuilder, usual_sizes
from asyncrl.presets.old_weights import add_idle_normalization
from asyncrl.presets.parts import AcerOptions, DqnOptions
from asyncrl.presets.sizes import build_if_it_fits, checked_sizes
from asyncrl.presets.unused import unused_settings
from asyncrl.typed import converted, is_plain, kinds_of, typed
from asyncrl.vector_envs import as_single, is_of_a_vector

_OPTIONS: dict[str, Any] = {"ACER": AcerOptions, "DQN": DqnOptions}  # By family.


@typed
def make_agent(
    algorithm: str | type,
    env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any],
    *,
    lr: float | None = None,
    hidden_sizes: Sequence[int] | None = None,
    recurrent: bool = False,
    normalize: bool | None = None,
    model: Any = None,
    encoder: Any = None,
    optimizer: Any = None,
    **settings: Any,
) -> Any:
    """Build an agent, its network and a shared optimizer from the env's spaces.

    Args:
        algorithm: One of `ALGORITHMS`, or your subclass of an agent, which gets its defaults.
        lr: The learning rate. None: the algorithm's default.
        hidden_sizes: The dense layers. None: two of 64, one of 256 after an image's convolutions,
            or none after an `encoder`.
        recurrent: Make the last hidden layer an LSTM. Not for the asynchronous Q-learners.
        normalize: Standardise a vector's fields by running statistics, which workers share.
            None: in a default network for observations without images.
        model: Your function of (observation_space, action_space), which returns the whole network.
        encoder: Or one that returns its body, whose features [batch, width] feed the usual heads.
        optimizer: "adam", "rmsprop" or "rmsprop-eps-inside-sqrt"; or a dict of such a `name` and
            its other arguments. None: Adam, which for A3C on vectors has no momentum.
        settings: For the agent's constructor, in place of the defaults. ACER also takes
            `replay_capacity`. DQN takes that, `dueling`, `c51`, `memory`, `noisy_net_sigma`,
            `prioritized`, `num_steps`, `start_epsilon`, `final_epsilon`, `final_exploration_steps`,
            `temperature`, `hindsight=True`, and an `explorer` by name.
    """
    env = as_single(env)
    name, kinds = algorithm_of(algorithm), kinds_of(*declarations(algorithm))
    recipe, is_box = RECIPES[name], isinstance(env.action_space, gym.spaces.Box)
    require_served(recipe.family, env.action_space)
    if recurrent and recipe.family == "Q-learning":
        raise ValueError(f"{name} has no recurrent form; use a3c, ppo, acer, impala or dqn.")
    settings = converted(settings, kinds)
    shape = {"hidden_sizes": hidden_sizes, "recurrent": recurrent, "normalize": normalize}
    named = {"lr": lr, "optimizer": optimizer, "model": model, "encoder": encoder}
    given = settings | {key: x for key, x in (shape | named).items() if x not in (None, False)}
    given |= {key: x for key, x in [("lr", lr), ("normalize", normalize)] if x is not None}
    for key, reason in unused_settings(name, is_box, given).items():
        raise ValueError(f"{key} would have no effect, since {reason}; leave it out.")

    is_vector = not has_images(env.observation_space)
    defaults, head = recipe.defaults(is_vector, is_box), {}
    if is_of_a_vector(env) and not recurrent:
        defaults |= recipe.for_batches
    is_chosen, is_own = normalize is not None, model is not None or encoder is not None
    normalize = shape["normalize"] = bool(normalize) if is_chosen else is_vector and not is_own
    if kind := _OPTIONS.get(recipe.family):
        options = kind(**{key: settings.pop(key) for key in kinds_of(kind) if key in settings})
        defaults, head = defaults | options.parts(env.action_space, settings), options.network()
    spec, sigma = {"name": name, **shape, **head}, head.pop("noisy_net_sigma", None)
    if recipe.family == "A3C":
        head["has_tanh"] = (defaults | settings)["scale_rewards"]
    memory = head.pop("memory", None) or ("lstm" if recurrent else None)
    if model is not None:
        network, phi = _own_model(model, env, normalize, settings)
        spec = {"name": "own"}
    else:
        builder, phi = _builder(encoder, env, normalize, settings)
        usual = [] if encoder is not None else usual_sizes(phi)
        spec["hidden_sizes"] = sizes = checked_sizes(
            usual if hidden_sizes is None else hidden_sizes
        )
        network = build_if_it_fits(lambda: builder(sizes, memory).build(recipe.family, head), sizes)
    if normalize and not is_chosen:
        network.register_load_state_dict_pre_hook(add_idle_normalization)
    if sigma is not None:
        to_factorized_noisy(network, sigma)

    defaults |= {"phi": phi, "recurrent": bool(memory) or isinstance(network, Recurrent)}
    lr = defaults["lr"] if lr is None else real_number("lr", lr)
    usual_optimizer = defaults.pop("optimizer", "adam")
    optimizer = usual_optimizer if optimizer is None else optimizer
    accepted = kinds_of(*_constructors(algorithm))
    settings = {key: value for key, value in defaults.items() if key in accepted} | settings
    agent = agent_class(algorithm)(network, _make_optimizer(optimizer, network, lr), **settings)
    agent.network_spec = spec
    note_recipe(agent, given)
    return agent


def note_recipe(agent: Any, given: Mapping[str, Any]) -> None:
    """So that the command can rebuild the agent, and a resumed run keeps its first defaults."""
    chosen = {name: getattr(agent, name) for name in agent.hyperparameters}
    chosen |= agent.optimizer.defaults
    agent.defaulted = {name: value for name, value in chosen.items() if name not in given}
    agent.given = {name: value if is_plain(value) else ... for name, value in given.items()}


def agent_class(algorithm: str | type) -> Any:
    if isinstance(algorithm, type):
        return algorithm
    return pkgutil.resolve_name(f"asyncrl.agents.{RECIPES[algorithm].agent}")


def algorithm_of(algorithm: str | type) -> str:
    """The row of the table. A class with no parent there is taken for an actor-critic."""
    if not isinstance(algorithm, type):
        return one_of("algorithm", algorithm, *ALGORITHMS)
    if not issubclass(algorithm, NetworkAgent):
        raise MisfitError(
            f"{algorithm.__name__} builds on no agent of asyncrl's, so it has no default network. "
            "Subclass one, such as A3C, or give an instance to train_agent_async."
        )
    rows = {agent_class(name): name for name in RECIPES}
    return next((rows[parent] for parent in algorithm.__mro__ if parent in rows), "a3c")


def declarations(algorithm: str | type) -> list[Callable[..., Any]]:
    """What declares the settings of `make_agent` for this algorithm."""
    options = _OPTIONS.get(RECIPES[algorithm_of(algorithm)].family)
    return [*_constructors(algorithm), *([options] if options else []), make_agent]


def _constructors(algorithm: str | type) -> list[Any]:
    """A subclass that passes keywords on takes its parents' too. The class itself comes last."""
    found: list[Any] = []
    for parent in agent_class(algorithm).__mro__:
        found.insert(0, parent)
        if all(x.kind is not x.VAR_KEYWORD for x in inspect.signature(parent).parameters.values()):
            break
    return found


def _own_model(
    make: Any, env: Any, normalize: bool, settings: Mapping[str, Any]
) -> tuple[Any, Any]:
    model = own_models.make_module("model", make, env, normalize)
    phi = settings.get("phi") or own_models.RawInputs(env.observation_space, model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        own_models.run_on_a_sample("model", model, numeric_part(env.observation_space), phi)
    return model, phi


def _builder(
    make: Any, env: Any, normalize: bool, settings: Mapping[str, Any]
) -> tuple[Callable[..., NetworkBuilder], Any]:
    """A function of the hidden sizes and the memory, and the `phi` for what it builds."""
    if make is None:
        features = Features(env.observation_space)
        return functools.partial(NetworkBuilder, features, env.action_space, normalize), features
    encoder = own_models.make_module("encoder", make, env, normalize)
    phi = settings.get("phi") or own_models.RawInputs(env.observation_space, encoder)
    output = own_models.run_on_a_sample(
        "encoder", encoder, numeric_part(env.observation_space), phi
    )
    body = encoder, own_models.encoder_width(output)
    return functools.partial(NetworkBuilder, body, env.action_space, False), phi


def _make_optimizer(choice: Any, model: nn.Module, lr: float) -> torch.optim.Optimizer:
    options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    kind = BY_NAME[one_of("optimizer", options.pop("name", "adam"), *BY_NAME)]
    if not (parameters := list(model.parameters())):
        raise MisfitError("The model has no parameters to learn; give it a layer.")
    for name in options.keys() - (kinds := kinds_of(kind)).keys() | options.keys() & {"lr"}:
        raise ValueError(f"The optimizer's table cannot set {name}; leave it out.")
    return kind(parameters, lr=lr, **converted(options, kinds))
