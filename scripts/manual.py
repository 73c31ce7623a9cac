"""MkDocs hooks. They add the root's pages to the site, and write the reference from the code."""

import contextlib
import importlib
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
from asyncrl.config import RunConfig, ScriptFlags
from asyncrl.config.run import FOR_WORKERS
from asyncrl.config.settings import declared

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"index.md": "README.md"} | {x: x for x in ("CHANGELOG.md", "CONTRIBUTING.md")}
WRAPPED_CELLS = "\n.rst-content table.docutils td { white-space: normal; }\n"
# A class lists the members that it defines with a docstring. These classes have methods that are
# only for the trainer, or inherit some that are for users, so they list only those named.
MEMBERS = {
    "asyncrl.agents.Agent": "act observe get_statistics deterministic eval_mode save load",
    "asyncrl.agents.A3C": "backend loss extra_loss",
    "asyncrl.agents.ACER": "backend extra_loss",
    "asyncrl.agents.DQN": "backend optim_t pretrain setup_actor_learner_training",
    "asyncrl.agents.IMPALA": "backend extra_loss",
    "asyncrl.agents.async_q.AsyncQ": "backend epsilon final_epsilon",
    "asyncrl.callbacks.Callback": (
        "on_run_start on_episode_start on_episode_end on_evaluation on_progress on_checkpoint "
        "on_steps on_seconds on_run_end"
    ),
    "asyncrl.config.RunConfig": "",
    "asyncrl.explorers.ParameterNoise": "select_action",
    "asyncrl.replay_buffers.EpisodicReplayBuffer": (
        "append stop_current_episode sample_episodes save load"
    ),
    "asyncrl.replay_buffers.Hindsight": "",
    "asyncrl.replay_buffers.PrioritizedReplayBuffer": "update_errors",
    "asyncrl.replay_buffers.ReplayBuffer": "append stop_current_episode sample save load",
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
    for module in modules:
        for path, value in exports(module):
            twin = next((other for other, x in names if x is value), None)
            entries.append(stub(path, f"The same as `{twin}`.") if twin else entry(path, value))
    return "\n\n".join([f"# {package.__name__}", package.__doc__, *entries])


def entry(path: str, value: Any) -> str:
    if getattr(value, "__module__", "").startswith("gymnasium."):
        return stub(path, f"Gymnasium's own `gymnasium.wrappers.{value.__name__}`.")
    options = f"heading: {short(path)}, toc_label: {short(path)}"
    if value in (RunConfig, ScriptFlags):  # Their fields are on the page of settings.
        options += ", merge_init_into_class: false"
    if path in MEMBERS:
        options += f", inherited_members: true, members: {MEMBERS[path].split() or 'false'}"
    return f"::: {path}\n    options: {{{options}}}"


def stub(path: str, text: str) -> str:
    return f"## {short(path)} {{#{path}}}\n\n{text}"


def short(path: str) -> str:
    """The name within its package."""
    return path.split(".", 2)[-1]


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


class Constants(griffe.Extension):
    """Shows a default's value in place of the private constant that holds it."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            parameter.default = resolved(parameter.default, func.module)

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if attr.name == "ALGORITHMS":
            attr.value = repr(asyncrl.presets.ALGORITHMS)
        attr.value = resolved(attr.value, attr.module)


def resolved(value: Any, module: griffe.Module) -> Any:
    if isinstance(value, griffe.ExprName) and re.fullmatch(r"_[A-Z_]+", value.name):
        return repr(getattr(importlib.import_module(module.path), value.name))
    return value


def joined(names: re.Match[str]) -> str:
    """griffe ends a name at a space."""
    return re.sub(r",\s+", ",\N{NO-BREAK SPACE}", names[0])


def fenced(example: re.Match[str]) -> str:
    return f"```python\n{textwrap.dedent(example[1]).rstrip()}\n```\n"
