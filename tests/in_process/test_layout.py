"""The shape of the source: small folders, no import cycles, two sides that stay apart, and one class for each name."""

import ast
import collections
import graphlib
import importlib.util
import re

import pytest
from support.launching import ROOT, write_script

FOLDERS = {"safelaunch": "safelaunch", "launcher": "safelaunch.launcher", "handlers": "safelaunch.handlers"}


def modules(root):
    """Each module's file, by the name under which it is imported."""
    return {
        ".".join([package, *path.relative_to(root / folder).with_suffix("").parts]).removesuffix(".__init__"): path
        for folder, package in FOLDERS.items()
        for path in sorted((root / folder).rglob("*.py"))
    }


def imports(root):
    """Which of our modules each one names in an import statement, wherever that stands."""
    files = modules(root)
    graph = {name: set() for name in files}
    for name, path in files.items():
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                graph[name] |= {full if (full := f"{base}.{alias.name}") in files else base for alias in node.names}
    return {name: sorted(found & files.keys()) for name, found in graph.items()}


def a_cycle(root):
    """Modules of which each imports the next, or an empty list."""
    try:
        graphlib.TopologicalSorter(imports(root)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def crossings(root):
    def side(name):
        return name.split(".")[1:2]

    return [
        (name, other)
        for name, found in imports(root).items()
        for other in found
        if {*side(name), *side(other)} == {"launcher", "handlers"}
    ]


def twins(root):
    places = collections.defaultdict(list)
    for name, path in modules(root).items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    return {name: found for name, found in places.items() if len(found) > 1}


@pytest.mark.parametrize("folder", ["launcher", "handlers", "tests"])
def test_at_most_twelve_files_are_at_the_top(folder):
    files = [path.name for path in (ROOT / folder).iterdir() if path.is_file() and not path.name.startswith(".")]
    assert len(files) <= 12, sorted(files)


def test_there_is_no_import_cycle():
    assert not (cycle := a_cycle(ROOT)), " imports ".join(cycle)


def test_the_launcher_and_the_handlers_never_import_each_other():
    assert crossings(ROOT) == []


def test_no_class_name_is_used_twice():
    assert twins(ROOT) == {}


def test_every_package_is_installed():
    listed = re.search(r"(?ms)^packages = (\[.*?\])", (ROOT / "pyproject.toml").read_text())[1]
    packages = {name if path.stem == "__init__" else name.rpartition(".")[0] for name, path in modules(ROOT).items()}
    assert set(ast.literal_eval(listed)) == packages


@pytest.mark.parametrize(
    "closing",
    [
        "from ..first import First",
        "import safelaunch.launcher.first",
        "def later():\n    from .. import first",
        "if TYPE_CHECKING:\n    from safelaunch.launcher.first import First",
    ],
    ids=["relative", "absolute", "lazy", "for types"],
)
def test_a_planted_cycle_is_found(tmp_path, closing):
    write_script(tmp_path, "from .inner import Second", "launcher/first.py")
    write_script(tmp_path, "from .second import Second", "launcher/inner/__init__.py")
    write_script(tmp_path, "import os", "launcher/inner/second.py")
    assert a_cycle(tmp_path) == []
    write_script(tmp_path, closing, "launcher/inner/second.py")
    assert set(a_cycle(tmp_path)) == {f"safelaunch.launcher.{name}" for name in ("first", "inner", "inner.second")}


def test_a_planted_crossing_and_a_planted_twin_are_found(tmp_path):
    write_script(tmp_path, "class Same: ...", "launcher/one.py")
    write_script(tmp_path, "def later():\n    from ..launcher import one\n    class Same: ...", "handlers/other.py")
    assert crossings(tmp_path) == [("safelaunch.handlers.other", "safelaunch.launcher.one")]
    assert twins(tmp_path) == {"Same": ["safelaunch.launcher.one", "safelaunch.handlers.other"]}
