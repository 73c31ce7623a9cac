"""A report, and its tables in each format. Users' names stay text in all of them."""

import csv
import dataclasses
import html
import io
import json
import math
import re
from typing import Any, NamedTuple

from rich.cells import cell_len

from asyncrl.study.reporting import figures
from asyncrl.study.reporting.groups import Group, differing, split
from asyncrl.study.reporting.runs import FINISHED, REPEATED, STATES

Row = dict[str, Any]
_SEEDS_FOR_A_FAILURE = 10  # 9 times in 10, they show one that befalls a fifth of all runs.
_MOST_NAMED = 3  # Of the runs that have one problem.
_SOURCES = {
    "given": "the given bounds",
    "human": "the published random and human scores",
    "observed": "the lowest and highest of these runs' evaluations and scores",
}
_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "-": "-{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>asyncrl report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: white;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; border-bottom: 1px solid #dde1e7 }
th { border-bottom-color: #1c2330; vertical-align: bottom }
.number { text-align: right }
td.number { white-space: nowrap }
td:first-child { min-width: 7rem }
img { width: 100% }
</style>
<h1>Report</h1>
"""


class Table(NamedTuple):
    """The first row is the header. The first `names` columns are text, and the rest numbers."""

    title: str
    names: int
    rows: list[list[str]]


@dataclasses.dataclass
class Report:
    """What `report` found. Its rows are dicts, in which NaN is unknown and infinity is never.

    Attributes:
        results: For each env and variant, the `mean` score of its `seeds`, with the 95% interval
            from `low` to `high`, and what the `target` cost.
        aggregates: For each variant, the `iqm` of its normalised scores across envs.
        comparisons: The `probability` that a run of one `variant` beats a run of the `other`.
        scales: For each env, the scores that are normalised to `zero` and `one`.
        runs: Each run's `folder`, `seed`, `state`, `score` and any `problem`.
        notes: What to know before comparing the variants.
    """

    results: list[Row]
    aggregates: list[Row]
    comparisons: list[Row]
    scales: list[Row]
    runs: list[Row]
    notes: list[str]
    _groups: list[Group] = dataclasses.field(repr=False)

    def text(self) -> str:
        """For a terminal."""
        blocks = []
        for title, names, rows in self._tables():
            widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
            lines = [title]
            for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
                gaps = [" " * (width - cell_len(x)) for width, x in zip(widths, row, strict=True)]
                cells = [x + gaps[i] if i < names else gaps[i] + x for i, x in enumerate(row)]
                lines.append("  ".join(cells).rstrip())
            blocks.append("\n".join(lines))
        return "\n\n".join([*blocks, "\n".join(self._remarks())]).rstrip() + "\n"

    def markdown(self) -> str:
        """As GitHub shows it."""

        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=//|\w+:)|(?<=www)\.", r"\\\g<0>", text)

        blocks = []
        for title, names, rows in self._tables():
            rule = ["-" if i < names else "-:" for i in range(len(rows[0]))]
            lines = [f"| {' | '.join(map(escape, row))} |" for row in [rows[0], rule, *rows[1:]]]
            blocks += [f"**{title}**", "\n".join(lines)]
        remarks = "\n".join(f"- {escape(line)}" for line in self._remarks())
        return "\n\n".join([*blocks, remarks]).rstrip() + "\n"

    def latex(self) -> str:
        """A `tabular` for each table, with the rules of the package booktabs."""
        lines = []
        for title, names, rows in self._tables():
            cells = [["".join(_LATEX.get(x, x) for x in cell) for cell in row] for row in rows]
            header, *body = (" & ".join(row) + r" \\" for row in cells)
            lines += [f"% {title}", rf"\begin{{tabular}}{{{'l' * names:r<{len(rows[0])}}}}"]
            lines += [r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
        text = "\n".join([*lines, *(f"% {line}" for line in self._remarks())])
        return re.sub(r"-\{\}(?!-)", "-", text).rstrip() + "\n"  # Only two would be a dash.

    def csv(self) -> str:
        """The `results`. Text that a spreadsheet would take for a formula gets a ' in front."""

        def cell(value: Any) -> Any:
            if isinstance(value, str):
                return re.sub(r"^(?=\s*[=+@-])", "'", figures.printable(value))
            return "" if math.isnan(value) else value

        rows = [self.results[0], *(map(cell, row.values()) for row in self.results)]
        csv.writer(file := io.StringIO(), lineterminator="\n").writerows(rows)
        return file.getvalue()

    def json(self) -> str:
        """All the attributes. What is unknown, or never happened, is null."""
        fields = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        finite = json.loads(json.dumps(fields), parse_constant=lambda _: None)
        return json.dumps({"format": 1, **finite}, indent=2) + "\n"

    def html(self) -> str:
        """One page that needs no other file, with each env's curves. It needs the extra `plot`."""
        parts = [_PAGE, *map(_html_table, self._tables())]
        if remarks := "".join(f"<li>{html.escape(line)}</li>" for line in self._remarks()):
            parts.append(f"<h2>Notes</h2><ul>{remarks}</ul>")
        for env, picture in figures.pictures(self._groups).items():
            parts.append(f"<h2>{html.escape(figures.printable(env))}</h2>")
            parts.append(f'<img alt="Learning curves" src="{picture}">')
        if settings := _settings_that_differ(self._groups):
            parts.append(_html_table(_table("Settings that differ", 99, settings)))
        runs = [
            {name.capitalize(): row[name] for name in ("folder", "env", "variant", "state")}
            | {"Seed": str(row["seed"]).replace("None", ""), "Score": _number(row["score"])}
            for row in self.runs
        ]
        return "\n".join([*parts, _html_table(_table("Runs", 4, runs)), "</html>\n"])

    def _tables(self) -> list[Table]:
        aggregates = [
            {"Variant": x["variant"], "IQM": _number(x["iqm"], 3), "95% interval": _interval(x, 3)}
            | {"Atari-5": _number(x["atari_5"], 3)}
            for x in self.aggregates
        ]
        comparisons = [
            {"Variant": x["variant"], "Other": x["other"]}
            | {"Verdict": "better" if x["is_clear"] else "too few seeds to tell"}
            | {"Envs": str(x["envs"]), "Probability": f"{x['probability']:.2f}"}
            | {"95% interval": "" if math.isnan(x["low"]) else f"{x['low']:.2f} to {x['high']:.2f}"}
            for x in self.comparisons
        ]
        tables = [
            _table(
                "Mean score of the last weights, over seeds", 2, list(map(_score, self.results))
            ),
            _table("Median cost of the target", 2, [*filter(None, map(_cost, self.results))]),
            _table("Interquartile mean of normalised scores, across envs", 1, aggregates),
            _table("Probability that a run beats one of the other variant", 3, comparisons),
        ]
        return [table for table in tables if len(table.rows) > 1]

    def _remarks(self) -> list[str]:
        lines, fewest = [], min((x["seeds"] for x in self.results if x["seeds"]), default=math.inf)
        if fewest == 1:
            lines.append("One seed gives no interval, and is too few to tell. Train 5 or more.")
        elif fewest < _SEEDS_FOR_A_FAILURE:
            lines.append(
                f"{fewest} seeds can all miss a failure, and then a mean's interval is too narrow. "
                f"To cite one, train {_SEEDS_FOR_A_FAILURE}."
            )
        for source, words in _SOURCES.items() if self.aggregates else ():
            scales = [x for x in self.scales if x["source"] == source]
            ends = [f"{x['env']} {_number(x['zero'])} and {_number(x['one'])}" for x in scales]
            lines += [f"0 and 1 are {words}: {'; '.join(ends)}."] * bool(ends)
        troubled = split(
            [x for x in self.runs if x["problem"]], lambda x: (x["state"], x["problem"])
        )
        for (state, problem), runs in troubled.items():
            named = ", ".join(x["folder"] for x in runs[:_MOST_NAMED])
            more = f" and {len(runs) - _MOST_NAMED} more" * (len(runs) > _MOST_NAMED)
            state = "not scored" if state == FINISHED else state
            lines.append(f"{state.capitalize()}: {named}{more}. {' '.join(problem.split())}")
        return [figures.printable(line) for line in [*lines, *self.notes]]


def _score(row: Row) -> Row:
    runs = sum(row[state] for state in STATES if state != REPEATED)
    return {
        "Env": row["env"],
        "Variant": row["variant"],
        "Steps": _number(row["steps"]),
        "Seeds": f"{row['seeds']}" + f" of {runs}" * (runs > row["seeds"]),
        "Score": _number(row["mean"]),
        "95% interval": _interval(row),
    }


def _cost(row: Row) -> Row | None:
    if math.isnan(row["reached"]):
        return None
    return {
        "Env": row["env"],
        "Variant": row["variant"],
        "Target": _number(row["target"]),
        "Reached by": f"{row['reached']} of {row['finished'] + row['failed']}",
        "Steps": _number(row["steps_to_target"]),
        "CPU seconds": _number(row["cpu_seconds_to_target"], 3) or "unknown",
    }


def _settings_that_differ(groups: list[Group]) -> list[Row]:
    """Within an env. Of two algorithms' settings, only those that a config states."""
    rows = []
    for env, same in split(groups, lambda x: x.env).items():
        names = set(differing(same)) & {name for x in same for name in x.stated} - {"algorithm"}
        names.update(*map(differing, split(same, lambda x: x.settings.get("algorithm")).values()))
        for group in same if names else ():
            values = {name: group.settings.get(name, "") for name in sorted(names)}
            rows.append({"Env": env, "Variant": group.variant, **values})
    return rows


def _number(value: float, digits: int = 4) -> str:
    if not math.isfinite(value):
        return "never" if value == math.inf else ""
    return f"{value:,.0f}" if 999 < abs(value) < 1e15 else f"{value:.{digits}g}"


def _interval(row: Row, digits: int = 4) -> str:
    ends = [_number(row[end], digits) for end in ("low", "high")]
    return " to ".join(ends) if all(ends) else ""


def _table(title: str, names: int, rows: list[Row]) -> Table:
    """Without the columns that are empty."""
    header = list({name: None for row in rows for name, cell in row.items() if cell})
    cells = [header, *([row.get(name, "") for name in header] for row in rows)]
    return Table(title, names, [[figures.printable(cell) for cell in row] for row in cells])


def _html_table(table: Table) -> str:
    lines = []
    for number, row in enumerate(table.rows):
        tags = [
            ("td" if number else "th") + " class=number" * (i >= table.names)
            for i in range(len(row))
        ]
        lines.append("".join(f"<{tag}>{html.escape(x)}" for tag, x in zip(tags, row, strict=True)))
    return "\n<tr>".join([f"<h2>{table.title}</h2><div><table>", *lines]) + "</table></div>"
