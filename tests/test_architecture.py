"""What import-linter's layers do not see."""

import ast
import graphlib
import re
from collections import Counter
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
    words |= {"text", "number", "category", "auto", "labels", "json", "all"}
    kinds = {entry.kind for entry in votesack.plugins().kinds} - words
    assert not [
        (name, node.value)
        for name, node in core_nodes("votesack.defaults", "votesack.testing")
        if isinstance(node, ast.Constant) and node.value in kinds
    ]


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def defined_in(tree):
    return {
        getattr(node, "name", None) or getattr(node, "attr", None) or getattr(node, "id", None)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        or isinstance(getattr(node, "ctx", None), ast.Store)
    }


def private_names_in(tree):
    """Those that a module imports, or reads from an object."""
    nodes = list(ast.walk(tree))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    return {name for name in names if re.match(r"_[^_]", name)}


def test_no_module_reads_the_private_names_of_another():
    # Libraries' own are defined in none of our modules, but for a named tuple's `_fields`.
    ours = set().union(*map(defined_in, SOURCES.values())) - {"_fields"}
    found = {name: private_names_in(tree) & ours - defined_in(tree) for name, tree in SOURCES.items()}
    assert {name: private for name, private in found.items() if private} == {}
