"""Train A3C on an Atari game, or evaluate a trained agent.

train_a3c.py 16 --env Breakout
train_a3c.py 16 --env Pong --steps 1e6
train_a3c.py --resume results/RUN
train_a3c.py --demo --load results/RUN
"""

import dataclasses
from typing import Any, ClassVar, Literal

from flags import AtariFlags
from runner import Env, exit_cleanly, run, set_learning_rate

from asyncrl.agents import A3C
from asyncrl.config import setting
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.optimizers import SharedRMSpropDebiased, SharedRMSpropEpsInsideSqrt
from asyncrl.presets import FastA3C, centred, papers

PAPER = {"lr": 7e-4, "t_max": 5, "steps": 80_000_000, "eval_n_steps": 125_000}
FAST = {name: getattr(FastA3C, name) for name in ("t_max", "beta", "lr", "envs_per_worker")}
FAST |= {"steps": 5_000_000}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(AtariFlags):
    presets: ClassVar = {"paper": PAPER, "fast": FAST}
    unnamed_preset = "paper"

    preset: Literal["tuned", "paper", "fast"] = setting("tuned", "the recipe")
    beta: float = setting(0.01, "the first weight of the entropy bonus")
    use_lstm: bool = setting(False, "put an LSTM of 256 cells before the heads")
    load_pretrained: bool = setting(False, "evaluate the included agent for --env")

    lr: float = 7e-4
    t_max: int = 32
    steps: int = 10_000_000
    eval_n_steps: int | None = 10_000


def tuned_recipe(args: Flags, env: Env) -> tuple[A3C, list[Any]]:
    """The paper's algorithm and layers, with LayerNorm, a normalised input and long rollouts."""
    model = centred.a3c_network(env, recurrent=args.use_lstm)
    agent = A3C(
        model,
        # The dense layer's gradients are near 1e-3, so an eps near their square would slow it.
        SharedRMSpropDebiased(model.parameters(), lr=args.lr, eps=1e-8, alpha=0.999),
        t_max=args.t_max,
        gamma=0.99,
        gae_lambda=0.92,
        beta=args.beta,
        max_grad_norm=40.0,
        recurrent=args.use_lstm,
        backend=args.backend,
    )
    return agent, [
        LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate),
        LinearInterpolationHook(args.steps, args.beta, 0, set_beta),
    ]


def set_beta(env: Env, agent: A3C, value: float) -> None:
    agent.beta = value


def paper_recipe(args: Flags, env: Env) -> tuple[A3C, list[Any]]:
    """The network, optimizer and schedule of Mnih et al. 2016."""
    model = papers.a3c_network(env, recurrent=args.use_lstm)
    agent = A3C(
        model,
        SharedRMSpropEpsInsideSqrt(model.parameters(), lr=args.lr, eps=0.1, alpha=0.99),
        t_max=args.t_max,
        gamma=0.99,
        beta=args.beta,
        phi=papers.scale_pixels,
        max_grad_norm=40.0,
        recurrent=args.use_lstm,
        backend=args.backend,
    )
    return agent, [LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate)]


def fast_recipe(args: Flags, env: Env) -> tuple[A3C, list[Any]]:
    recipe = FastA3C(lr=args.lr, beta=args.beta, t_max=args.t_max, recurrent=args.use_lstm)
    return recipe.make_agent(env, args.backend), recipe.make_hooks(args.steps)


def main() -> None:
    args = Flags.read(__doc__)
    run(args, {"tuned": tuned_recipe, "paper": paper_recipe, "fast": fast_recipe}[args.preset])


if __name__ == "__main__":
    exit_cleanly(main)
