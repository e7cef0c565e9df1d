"""Third parties' plugins, through real entry points and in a process of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import votesack
import votesack_plugins

ROOT = Path(__file__).parents[2]
TWO_THIRDS = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference/plugins.md").read_text(), re.DOTALL)[1]
BROKEN = {
    "missing": ("import no_such_module", "No module named 'no_such_module'"),
    "quitter": ("import sys; print('bye'); sys.exit(3)", "SystemExit: 3"),
    "misspelt": (
        TWO_THIRDS.replace("votesack_components", "votesack_component"),
        "unknown hook 'votesack_component'",
    ),
    "unmarked": (TWO_THIRDS.replace("@plugin.hookimpl", ""), "is marked with @plugin.hookimpl"),
    "duplicate": (
        TWO_THIRDS.replace("two-thirds", "majority"),
        "duplicate kind: the provider 'majority' belongs to votesack",
    ),
    "raising": (TWO_THIRDS.replace("[TwoThirds]", "1 / 0"), "ZeroDivisionError"),
    "skipping": ("import pytest; pytest.importorskip('no_such_module')", "Skipped"),
    "silent": (TWO_THIRDS.replace("return [TwoThirds]", "pass"), "returned nothing"),
    "undefined": (
        TWO_THIRDS.replace("    def table", "    size: 'Size' = 1\n\n    def table"),
        "'Size' is not defined",
    ),
    "junk": (TWO_THIRDS.replace("[TwoThirds]", "[42]"), "is not a subclass"),
    "abstract": (TWO_THIRDS.replace("def table", "def tabel"), "does not define table"),
}


def run_with(site, *arguments):
    folders = [site, ROOT / "framework", ROOT / "plugins"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    ran = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        env=environment,
        cwd=site,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, source in {
        "good": TWO_THIRDS,
        **{name: source for name, (source, _) in BROKEN.items()},
    }.items():
        (folder / f"{name}.py").write_text(source)
        (metadata := folder / f"{name}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[votesack]\nplugin = {name}\n")
    return folder


def test_each_failure_is_listed_with_its_cause(site):
    listing = json.loads(run_with(site, "votesack", "plugins", "--json"))
    causes = {entry["package"]: entry["cause"] for entry in listing["failures"]}
    assert causes.keys() == BROKEN.keys()
    for name, (_, cause) in BROKEN.items():
        assert cause in causes[name]
    assert [entry["kind"] for entry in listing["kinds"] if entry["package"] != "votesack"] == ["two-thirds"]


@pytest.mark.slow
def test_a_good_plugin_works_among_broken_ones(site, write):
    members = write("name,accuracy\na,0.8\nb,0.8\nc,0.8\n")
    flags = ["--objective", "multiclass", "--set", "objective.provider=two-thirds", "--json"]
    result = json.loads(run_with(site, "votesack", "select", members, *flags))
    assert (result["accuracy"], result["status"]) == (pytest.approx(0.896), "optimal")
    assert "provider.two-thirds" in json.loads(run_with(site, "votesack", "schema"))["$defs"]


@pytest.mark.parametrize("name", ["escalate", "knapsack", "overrule"])
@pytest.mark.slow
def test_an_example_plugin_installs_and_passes_its_own_tests(tmp_path, name):
    package = ROOT / f"examples/votesack-{name}"
    run_with(
        tmp_path,
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path,
        package,
    )
    assert " passed" in run_with(tmp_path, "pytest", "-p", "no:cacheprovider", package / "tests")


def test_a_selector_that_breaks_its_interface_gets_a_message():
    class Forgetful(votesack.plugin.Selector):
        kind: str = "forgetful"
        option: object = None

        def run(self, search):
            search.consider([0])

    pool = {"name": ["a"], "accuracy": [0.8]}
    with pytest.raises(votesack.VotesackError, match=r"must return a plugin\.Stop, not None"):
        votesack.select(pool, selector=Forgetful())
    with pytest.raises(votesack.VotesackError, match="selector: its options must be fit for JSON"):
        votesack.select(pool, selector=Forgetful(option=object()))


def test_a_first_selection_imports_only_what_it_uses():
    probe = (
        "import sys, votesack; votesack.select({'name': list('abc'), 'accuracy': [0.7, 0.8, 0.9]}); "
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", probe], text=True).split())
    unused = {f"votesack_plugins.{folder}" for folder in ("connectors", "featurizers", "readers")}
    assert not loaded & {*unused, "scipy", "numba", "sklearn", "polars", "asyncio"}


def test_each_folder_lists_the_roles_of_its_components():
    for folder, roles in votesack_plugins._FOLDERS.items():
        assert {component.role for component in getattr(votesack_plugins, folder).COMPONENTS} == roles


def test_a_schema_has_the_docstrings_of_inherited_options():
    options = votesack_plugins.objectives.Correlated.model_json_schema()["properties"]
    assert options["correlation"]["description"].startswith("ρ, the correlation")
    assert options["classes"]["description"].startswith("The number of classes.")
