"""MkDocs hooks. They add the root's pages to the site, and write the reference from the code."""

import contextlib
import io
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import griffe
from mkdocs.structure.files import File
from pygments.formatters import HtmlFormatter

import asyncrl
from asyncrl.cli.main import main
from asyncrl.config import RunConfig
from asyncrl.config.run import FOR_WORKERS
from asyncrl.config.settings import declared

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
WRAPPED_CELLS = "\n.rst-content table.docutils td { white-space: normal; }\n"
# A class lists the members that it defines with a docstring. For these, it lists only the named.
MEMBERS = {
    "asyncrl.config.RunConfig": [],
}


def on_config(config: Any) -> None:
    (section,) = (x["Reference"] for x in config.nav if isinstance(x, dict) and "Reference" in x)
    section += ["reference/flags.md", "reference/settings.md"]
    section += [f"reference/{package.__name__}.md" for package in packages()]


def on_files(files: Any, config: Any) -> None:
    pages = {name: root_page(source) for name, source in ROOT_PAGES.items()}
    pages |= {"reference/flags.md": flags_page(), "reference/settings.md": settings_page()}
    pages |= {f"reference/{package.__name__}.md": package_page(package) for package in packages()}
    pages["manual.css"] = HtmlFormatter().get_style_defs(".highlight") + WRAPPED_CELLS
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    files.append(File.generated(config, "LICENSE", abs_src_path=str(ROOT / "LICENSE")))


def root_page(name: str) -> str:
    """On the site, it lies beside the pages of docs/."""
    return (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")


def packages() -> list[ModuleType]:
    return [asyncrl, *(x for _, x in exports(asyncrl) if isinstance(x, ModuleType))]


def exports(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in sorted(module.__all__, key=str.lower):
        yield f"{module.__name__}.{name}", getattr(module, name)


def package_page(package: ModuleType) -> str:
    names = [(path, x) for path, x in exports(package) if not isinstance(x, ModuleType)]
    modules = [x for _, x in exports(package) if isinstance(x, ModuleType) and x not in packages()]
    entries = [entry(path, value) for path, value in names]
    for path, value in (export for module in modules for export in exports(module)):
        twin = next((other for other, x in names if x is value), None)
        entries.append(stub(path, f"The same as `{twin}`.") if twin else entry(path, value))
    return "\n\n".join([f"# {package.__name__}", package.__doc__, *entries])


def entry(path: str, value: Any) -> str:
    if getattr(value, "__module__", "").startswith("gymnasium."):
        return stub(path, f"Gymnasium's own `gymnasium.wrappers.{value.__name__}`.")
    options = f"heading: {path.removeprefix('asyncrl.')}, toc_label: {path.split('.', 2)[-1]}"
    if path in MEMBERS:
        options += f", inherited_members: true, members: {MEMBERS[path] or 'false'}"
    return f"::: {path}\n    options: {{{options}}}"


def stub(path: str, text: str) -> str:
    label = path.split(".", 2)[-1]
    return f"## {path.removeprefix('asyncrl.')} {{#{path} data-toc-label='{label}'}}\n\n{text}"


def flags_page() -> str:
    overview = help_of()
    commands = re.findall(r"^    (\w+)  ", overview, re.M)
    sections = [f"## asyncrl {name}\n\n```text\n{help_of(name)}```" for name in commands]
    return "\n\n".join(["# Flags", f"```text\n{overview}```", *sections])


def help_of(*command: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="90", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        main([*command, "--help"])
    return printed.getvalue()


def settings_page() -> str:
    rows = [
        f"| `{name}` | {escaped(x.describe())} | {'no' if name in FOR_WORKERS else 'yes'} |"
        for name, x in declared(RunConfig).items()
    ]
    about = "The fields of `RunConfig`, which are keywords of `train_agent_async`."
    header = "| Setting | Meaning | In-process too |\n|-|-|-|"
    return "\n".join(["# A run's settings\n", f"{about}\n", header, *rows])


def escaped(text: str) -> str:
    """Markdown would take the <worker> of a file's name for a tag."""
    return re.sub(r"(`[^`]*`)|<(?=\w+>)", lambda found: found[1] or "&lt;", text)


class Docstrings(griffe.Extension):
    """Lets griffe read two habits of our docstrings: names that share a line, and bare examples."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r"^    \w+(,\s+\w+)+:", joined, obj.docstring.value, flags=re.M)
            obj.docstring.value = escaped(re.sub(r"Example:\n((?:    .*\n?)+)", fenced, text))


def joined(names: re.Match[str]) -> str:
    """griffe ends a name at a space."""
    return re.sub(r",\s+", ",\N{NO-BREAK SPACE}", names[0])


def fenced(example: re.Match[str]) -> str:
    return f"```python\n{textwrap.dedent(example[1]).rstrip()}\n```\n"
