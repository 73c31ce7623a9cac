"""What the reference lists is what is public. .ci/run builds the site itself."""

import importlib
import inspect
import re
from pathlib import Path

import manual

import asyncrl

ROOT = Path(__file__).parents[1]


def walk(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from walk(value)


PUBLIC = dict(walk(asyncrl))
NAMES = {path: x for path, x in PUBLIC.items() if not inspect.ismodule(x)}
OURS = {p: x for p, x in NAMES.items() if getattr(x, "__module__", "").startswith("asyncrl")}


def test_the_reference_lists_exactly_the_public_names():
    pages = "\n".join(map(manual.package_page, manual.packages()))
    listed = re.findall(r"(?:^::: |\{#)([\w.]+)", pages, re.M)
    assert sorted(listed) == sorted(NAMES)


def test_each_package_that_exports_names_is_public_and_in_the_overview():
    folders = (ROOT / "asyncrl").glob("*/__init__.py")
    packages = [importlib.import_module(f"asyncrl.{path.parent.name}") for path in folders]
    exporting = {package.__name__ for package in packages if hasattr(package, "__all__")}
    listed = re.findall(r"^\| `asyncrl\.(\w+)`", (ROOT / "docs/reference.md").read_text(), re.M)
    assert exporting <= PUBLIC.keys()
    assert listed == [name for name in asyncrl.__all__ if inspect.ismodule(getattr(asyncrl, name))]


def test_each_public_name_has_a_docstring_of_its_own():
    def has_one(value):  # A dataclass or a named tuple without one gets its signature.
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")

    assert [path for path, value in OURS.items() if not has_one(value)] == []


def test_docstrings_describe_only_arguments_that_exist():
    wrong = []
    for path, value in OURS.items():
        for section in re.findall(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(value), re.M):
            described = ",".join(re.findall(r"^    (\w+(?:,\s+\w+)*):", section, re.M))
            taken = inspect.signature(value).parameters
            wrong += [(path, name) for name in re.findall(r"\w+", described) if name not in taken]
    assert wrong == []


def test_the_manual_imports_only_public_names():
    text = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    imports = re.findall(r"from (asyncrl[\w.]*) import (\([^)]*\)|.*)", text)
    used = {f"{module}.{x}" for module, names in imports for x in re.findall(r"\w+", names)}
    assert used
    assert used - PUBLIC.keys() == set()


def test_the_members_that_are_listed_by_name_exist_and_have_docstrings():
    named = [(NAMES[path], x) for path, names in manual.MEMBERS.items() for x in names.split()]
    assert [(owner, name) for owner, name in named if not getattr(owner, name).__doc__] == []
