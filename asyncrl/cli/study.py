"""`asyncrl study` and `asyncrl tune`."""

import argparse
import shlex
import sys
from typing import Any

from asyncrl.config.options import KEYS, TABLES, TUNE
from asyncrl.credentials import hide_in_command
from asyncrl.study.asked import read_plan
from asyncrl.study.grid import train_all
from asyncrl.study.plan import Plan, describe
from asyncrl.study.reporting.summary import report
from asyncrl.study.tuning import RECHECK, search


def run_study(args: argparse.Namespace) -> None:
    plan = _read_plan(args, "vary")
    results, outdir = train_all(plan, _again(args)), plan.whole["outdir"]
    print(report(outdir).text())
    print(f"Next: {shlex.join(['asyncrl', 'report', str(outdir), '--out', 'report.html'])}")
    if failed := sum(run.score is None for run in results):
        sys.exit(
            f"error: {failed} of {len(results)} runs did not finish. The same command tries them "
            "again."
        )


def run_tune(args: argparse.Namespace) -> None:
    plan = _read_plan(args, "space")
    tuned = search(plan, _again(args))
    print(report(plan.whole["outdir"] / RECHECK).text())
    chosen = " ".join(describe(name, value) for name, value in tuned.settings.items())
    print(f"The best is {tuned.name}: {chosen}" if chosen else "No trial beat the defaults.")
    commands = [["asyncrl", "train", "--config", str(path)] for path in tuned.configs.values()]
    print("Next:", *map(shlex.join, commands), sep="\n  ")


def _read_plan(args: argparse.Namespace, own_table: str) -> Plan:
    flags: dict[str, Any] = {
        name: x for name, x in vars(args).items() if name in KEYS | TUNE and x is not None
    }
    for table in (*TABLES, own_table):
        pairs = vars(args)[table]
        if pairs:
            flags[table] = dict(pairs)
        if table == own_table and len(dict(pairs)) < len(pairs):
            raise ValueError(f"--{table} has a setting twice; give all its values at once.")
    file = args.config
    flags |= {"env": args.named_env} if args.named_env and not args.env else {}
    if not file and flags.get("algorithm", "").lower().endswith(".toml"):
        file = flags.pop("algorithm")
    return read_plan(file, flags, args.command)


def _again(args: argparse.Namespace) -> str:
    return shlex.join(hide_in_command(args.words))
