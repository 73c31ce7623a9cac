"""`asyncrl export`."""

import argparse

from asyncrl.cli.trained import load_trained
from asyncrl.learner.compiled_policy import has_policy
from asyncrl.learner.export import Export, checked_path
from asyncrl.masks import KEY

_NOTES = {
    KEY: "true for each legal action",
    "state": "zeros at an episode's start, and then the last next_state",
}


def run_export(args: argparse.Namespace) -> None:
    out = args.out or "policy.onnx"
    path, trained = checked_path(out), load_trained(args)
    agent = trained.agent
    export = Export(agent, *trained.spaces, agent.deterministic, args.action_mask)
    export.write(path)
    print(f"Wrote {out} ({path.stat().st_size / 1000:,.0f} KB), and checked it against predict.")
    width = max(map(len, export.inputs | export.outputs))
    for title, examples in [("Inputs", export.inputs), ("Outputs", export.outputs)]:
        print(f"{title}:")
        for name, x in examples.items():
            shape = ", ".join(map(str, ["batch", *x.shape[1:]]))
            print(f"  {name:{width}}  {x.dtype} [{shape}]  {_NOTES.get(name, '')}".rstrip())
    if export.reads_mask:
        print(f"It keeps to the actions that obs.{KEY} allows.")
    chosen = ", as evaluation does" * (args.sample is None)
    if export.draws:
        print(f"It draws each action from the policy{chosen}. For the likeliest, add --no-sample.")
    elif has_policy(agent):
        print(f"It takes the likeliest action{chosen}. To draw from the policy, add --sample.")
    else:
        print("It takes the action of the highest value.")
