"""`asyncrl report`."""

import argparse
import contextlib
import sys
from pathlib import Path

from asyncrl.checks import import_extra
from asyncrl.storage.folders import check_writable, replace_file
from asyncrl.study.reporting.summary import report
from asyncrl.typed import read_value

_KINDS = {".html": "html", ".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}


def run_report(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser() if args.out else None
    if out:
        if out.suffix.lower() not in _KINDS or out.is_dir():
            raise ValueError(f"--out is {out}; name a file that ends in {', '.join(_KINDS)}.")
        check_writable(out.parent)
        if out.suffix.lower() == ".html":
            import_extra("matplotlib", "plot")
    targets, bounds = _by_env(args.target), _by_env(args.bounds)
    if "" in targets and len(targets) > 1:
        raise ValueError("Give --target once for all envs, or as ENV=SCORE for each.")
    if "" in bounds:
        raise ValueError("--bounds names no env; write ENV=LOW,HIGH.")
    with contextlib.redirect_stdout(sys.stderr):  # An env may print.
        found = report(
            args.runs,
            target=targets.get("", targets),
            bounds=bounds,
            episodes=args.episodes,
            env=args.env,
            model=args.model,
            env_args=dict(args.env_args),
        )
    if out:
        replace_file(out, getattr(found, _KINDS[out.suffix.lower()])().encode())
        print(f"Wrote {out}.", file=sys.stderr)
    print(getattr(found, args.kind or "text")(), end="")


def _by_env(pairs: list[str] | None) -> dict:
    parts = (pair.rpartition("=") for pair in pairs or ())
    return {env.strip(): read_value(value.strip()) for env, _, value in parts}
