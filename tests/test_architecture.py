"""What import-linter's layers do not see."""

import ast
import graphlib
import re
from pathlib import Path

import votesack

ROOT = Path(__file__).parent.parent
CORE = ROOT / "framework/votesack"
SOURCES = {
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts): ast.parse(path.read_text())
    for folder in ("framework", "plugins")
    for path in (ROOT / folder).rglob("*.py")
}


def core_nodes(*skipped):
    for name, tree in SOURCES.items():
        if name.startswith("votesack.") and not name.startswith(skipped or "-"):
            yield from ((name, node) for node in ast.walk(tree))


def test_no_import_goes_in_a_circle_even_inside_a_function():
    imports = {
        name.removesuffix(".__init__"): {
            f"{node.module}.{alias.name}"
            if {f"{node.module}.{alias.name}", f"{node.module}.{alias.name}.__init__"} & SOURCES.keys()
            else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for name, tree in SOURCES.items()
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(SOURCES)


def test_the_core_switches_on_no_rule():
    rules = {entry.component.__name__ for entry in votesack.plugins().kinds if entry.role == "rule"}
    assert not [
        name
        for name, node in core_nodes()
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "isinstance"
        and rules & set(re.findall(r"\w+", ast.unparse(node.args[1])))
    ]


def test_the_core_spells_kinds_only_as_defaults():
    # These kinds are also plain words, for a column, a figure or an option.
    words = {"accuracy", "measured", "sklearn", "vote", "disc", "include", "exclude", "table", "cascade"}
    words |= {"text", "number", "category"}
    kinds = {entry.kind for entry in votesack.plugins().kinds} - words
    assert not [
        (name, node.value)
        for name, node in core_nodes("votesack.defaults", "votesack.testing")
        if isinstance(node, ast.Constant) and node.value in kinds
    ]
