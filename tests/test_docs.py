"""Every command and code block of the README and the docs, and every example, runs as written.

A block marked `output` must be what the block before it printed.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jsonschema
import nbclient
import nbformat
import pytest

import votesack
from pages import assert_shows, blocks

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
GATEWAY = "http://127.0.0.1:8000/v1"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXPERIMENTS = sorted(path for path in ROOT.glob("examples/*") if path.suffix in (".toml", ".yaml", ".json"))
# What a test runs in place of a page's command.
SUBSTITUTES = {
    # This environment is installed already, and the test starts the mock.
    r"^(python3 -m venv|pip install '?\.|python3 mock_server).*": "true",
    r"^pip install --editable": "pip install --no-index --no-deps --no-build-isolation --target site",
    # These have tests of their own.
    r"^make (demo|test)": r"\g<0> --dry-run",
    r"^python (examples/answers/\w+\.py)": r"test -f \1",
    r"examples/(voting_paper|entropy_paper|entropy_in_a_pool)\.py": r"\g<0> --quick",
}


def as_tested(script):
    for pattern, substitute in SUBSTITUTES.items():
        script = re.sub(pattern, substitute, script, flags=re.MULTILINE)
    return script


@contextmanager
def mock_server(folder, page):
    """What a page has its reader start in another terminal, but on a port that is free."""
    example = runpy.run_path(str(folder / "examples/recording/mock_server.py"))
    reviews = example["REVIEWS"] if page.parent.name == "guides" else 200
    # Which rows `label` samples depends on the server's address, and this guide shows the result.
    port = example["PORT"] if page.name == "label-a-file.md" else 0
    for place in (folder, folder / "examples/recording"):
        example["write_reviews"](place / "reviews.csv", reviews, seed=0)
    config = folder / "examples/recording/models.toml"
    try:
        server = example["MockServer"](port)
    except OSError:
        pytest.skip(f"port {port} is in use")
    with server:
        config.write_text(config.read_text().replace(f":{example['PORT']}", f":{server.server_port}"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def gateway_of(script, **options):
    """Runs a script that ends with `votesack serve`, on a port that is free, and gives its address."""
    script = re.sub(r"(?m)^(votesack serve [^#\n]*)", r"exec \1 --port 0 ", script)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(["bash", "-euc", script], text=True, **pipes, **options) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving .* at (.*)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield found[1]
        finally:
            process.terminate()


def assert_runs(command, **options):
    ran = subprocess.run(command, capture_output=True, text=True, **options)
    assert ran.returncode == 0, f"{command[-1]}\n{ran.stderr}"
    return ran.stdout


def copy_examples(folder):
    """As in a fresh clone, without what the reader of a guide has written there."""
    written = shutil.ignore_patterns("pool", "labelled", "learned", "calls.jsonl", "__pycache__")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=written)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)


def steps_of(page):
    """A guide's blocks run one by one. On any other page, the Python blocks are one program, run last."""
    steps = blocks(page.read_text())
    if page.parent.name == "guides":
        return steps
    program = "\n".join(code for language, code in steps if language == "python")
    return [*(step for step in steps if step[0] != "python"), ("python", program)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        heading = f"(?im)^#+ {anchor.replace('-', '[- ]')}$"
        assert not anchor or re.search(heading, target.read_text().replace("'", "")), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    copy_examples(tmp_path)
    is_guide = page.parent.name == "guides"
    paths = {"PATH": BIN, "PYTHONPATH": tmp_path / "site"}
    environment = os.environ | {
        name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()
    }
    folder, printed, address = tmp_path, "", GATEWAY
    with ExitStack() as servers:
        if "mock_server.py" in page.read_text():
            servers.enter_context(mock_server(tmp_path, page))
        for language, code in steps_of(page):
            options = {"cwd": folder, "env": environment}
            if language == "output":
                assert_shows(code, printed)
            elif is_guide and (file := re.match(r"# (\S+\.\w+)\n", code)):
                (folder / file[1]).write_text(code)
            elif language == "python":
                printed = assert_runs([sys.executable, "-c", code.replace(GATEWAY, address)], **options)
            elif language == "sh" and re.search("(?m)^votesack serve ", code):
                address = servers.enter_context(gateway_of(as_tested(code), **options))
            elif language == "sh":
                printed = assert_runs(["bash", "-euc", as_tested(code)], **options)
                if is_guide and (entered := re.search("(?m)^cd (.*)", code)):
                    folder /= entered[1]


def test_shown_output_may_differ_only_in_times_and_last_digits():
    printed = "cost  p95 seconds  members\n1.01        0.002  knn-5\n\nSaved 20% of 1,000 in 0.5 s"
    assert_shows("cost  p95 seconds  members\n1.02          0.7  knn-5", printed)
    assert_shows("...\nSaved 20% of 1,001 in 3 s", printed)
    for shown in ("Saved 30% of 1,000 in 0.5 s", "Lost 20% of 1,000 in 0.5 s"):
        with pytest.raises(AssertionError):
            assert_shows(shown, printed)


@pytest.mark.slow
def test_the_demo_ends_with_a_saving(tmp_path):
    copy_examples(tmp_path)
    command = ["make", "--silent", "demo", f"BIN={BIN}", "--old-file=.venv/.installed-llm"]
    shown = assert_runs(command, cwd=tmp_path)
    saving = r"It got ([\d.]+)% of the new reviews right, at (\d+)% of the cost of large, which got ([\d.]+)%"
    assert list(map(float, re.search(saving, shown).groups())) == pytest.approx([98.9, 66, 98.2], rel=0.05)
    assert "A cascade matches large at" in shown
    first, *later = map(int, re.findall(r"cost (\d+)% of what large would", shown))
    assert min(later) < min(first, 70)
    assert (tmp_path / "out/demo/frontier.png").stat().st_size


@pytest.mark.parametrize("config", EXPERIMENTS, ids=lambda path: path.name)
@pytest.mark.slow
def test_an_example_experiment_runs(config, tmp_path):
    runs = votesack.run(config, tmp_path, overrides=["grid.seed=[0]"])
    assert {run.status for run in runs} <= {"optimal", "feasible", "done"}
    assert "Accuracy against cost" in votesack.report(tmp_path).read_text()
    if parse := {".toml": tomllib.loads, ".json": json.loads}.get(config.suffix):
        jsonschema.validate(parse(config.read_text()), votesack.schema())


@pytest.mark.slow
def test_the_demo_pool_comes_from_its_config(tmp_path):
    digits = ROOT / "examples/digits"
    jsonschema.validate(tomllib.loads((digits / "pool.toml").read_text()), votesack.schema("pool"))
    made, kept = (
        votesack.make_pool(digits / "pool.toml", tmp_path),
        votesack.read_pool(digits / "members.csv"),
    )
    assert made.names == kept.names
    assert made.accuracy == pytest.approx(kept.accuracy, abs=0.05)


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_tables_and_plots(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    shown = [output["data"] for output in outputs if "data" in output]
    pages = [data["text/html"] for data in shown if "text/html" in data]
    assert sum("Required recall &gt;= 0.9" in page for page in pages) == 2
    assert any("Methods by pools" in page for page in pages)
    assert sum("image/png" in data for data in shown) == 1
    assert max(len(data["text/plain"]) for data in shown[:3]) < 200


def test_the_api_reference_is_current():
    writer = runpy.run_path(str(ROOT / "docs/write_api.py"))
    for file, contents in writer["PAGES"].items():
        assert writer["page"](*contents) == (ROOT / "docs/reference" / file).read_text(), (
            "run python docs/write_api.py"
        )


def test_the_table_of_options_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_options.py"))["page"]()
    assert page == (ROOT / "docs/reference/options.md").read_text(), "run python docs/write_options.py"


def test_a_user_meets_only_the_users_names():
    starred = {}
    exec("from votesack import *", starred)
    assert {"select", "Result", "load", "plugin"} <= set(dir(votesack))
    assert "plugin" not in starred
    for name in votesack.plugin.__all__:
        assert not hasattr(votesack, name)


@pytest.mark.slow
def test_the_recording_example_keeps_its_estimate_and_passes_over_a_failing_member():
    shown = subprocess.check_output([sys.executable, ROOT / "examples/recording/run.py"], text=True)
    estimate, served = map(float, re.findall(r"(?:Estimate|Served): +([\d.]+)%", shown))
    assert estimate > 90
    assert served == pytest.approx(estimate, abs=4)
    assert re.search(r"Decision\(label='\w+'.*failed=\['small'\]", shown)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "said"), [("invoices", "rejected by the check"), ("reasoning", "small#3")])
def test_the_examples_of_answers_keep_their_estimates(name, said):
    shown = subprocess.check_output([sys.executable, ROOT / f"examples/answers/{name}.py"], text=True)
    estimate, served = map(float, re.findall(r"(?:Estimate|Served): +([\d.]+)%", shown))
    assert 93 < served == pytest.approx(estimate, abs=3)
    assert said in shown
