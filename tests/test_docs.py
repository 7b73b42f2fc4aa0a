"""The docs say what the product does."""

import pkgutil
import re
import shlex
import tomllib
from itertools import takewhile

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from fa4opt.cli import app
from fa4opt.commands.brief import brief
from fa4opt.core.environment import sign_of_gpu
from fa4opt.kernel import Kernel
from fa4opt.knobs import read_config, split_settings
from fa4opt.spec import bundled_kernels
from fa4opt.workloads import parse_workload
from tests.conftest import ROOT

DOCS = sorted(ROOT.glob("docs/*/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS, *ROOT.glob("skills/*/SKILL.md")]
COMMANDS = get_command(app).commands
OWN_FOLDERS = "fa4opt|kernels|tests|tools|examples|experiments|traces|docs|\\.ci"
replayed = pytest.mark.skipif(bool(sign_of_gpu()), reason="the page shows a replay")
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def command_lines(text):
    """The words after each `fa4opt`, in a block or in the prose, up to another program's."""
    lines = re.split(r"\n|&&| \| | > ", "".join(blocks(text, "sh")))
    for line in (*lines, *re.findall(r"`(fa4opt [a-z][^`]*)`", text)):
        if line.strip().startswith("fa4opt "):
            yield list(takewhile("--".__ne__, shlex.split(line, comments=True)[1:]))


def values_of(option, words):
    return [words[at + 1] for at, word in enumerate(words[:-1]) if word == option]


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_to_a_file_and_a_heading(path):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", path.read_text()):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


@each_page
def test_the_files_and_python_names_exist(path):
    text = path.read_text()
    for name in re.findall(rf"[` ]((?:{OWN_FOLDERS})/[\w./-]*)", text):
        assert "NAME" in name or (ROOT / name.rstrip(".")).exists(), name
    for name in re.findall(r"`(fa4opt(?:\.\w+)+)`", text):
        assert name == "fa4opt.families" or pkgutil.resolve_name(name)  # that is an entry point's
    for module, cell in re.findall(r"(?m)^\| `(fa4opt[\w.]+)` \| (`[^|]*)\|$", text):
        for name in re.findall(r"`([\w.]+)`", cell):
            assert pkgutil.resolve_name(f"{module}.{name}")


@each_page
def test_the_commands_take_the_options_shapes_and_knobs_that_are_shown(path):
    for name, *words in command_lines(path.read_text()):
        known = {flag for each in COMMANDS[name].params for flag in each.opts + each.secondary_opts}
        assert {word for word in words if word.startswith("-")} <= known, words
        for shape in values_of("--shape", words):
            assert shape.isupper() or ":" in shape or parse_workload(shape.removesuffix("-clip8"))
        settings = [each for each in values_of("--set", words) if not each.isupper()]
        if settings and not values_of("--kernel", words):
            assert read_config(Kernel.named("hopper").info.knobs, split_settings(settings))


def test_every_page_command_and_kernel_can_be_found():
    readme, commands = PAGES[0].read_text(), page("reference/commands")
    assert [path.name for path in DOCS if f"({path.relative_to(ROOT)})" not in readme] == []
    assert [name for name in COMMANDS if not re.search(rf"(?m)^\| `{name}\b", commands)] == []
    internals = page("internals/kernels") + page("internals/structure")
    assert [name for name in bundled_kernels() if f"`{name}`" not in internals] == []


def test_the_structure_page_names_every_part_in_the_order_of_the_layers():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"][:0:-1]  # all but __main__
    height = {name: n for n, layer in enumerate(layers) for name in re.findall(r"\w+", layer)}
    names = re.findall(r"(?m)^\| `([a-z]+)(?:/|\.py)` \|", page("internals/structure"))
    assert sorted(names) == sorted(height) and names == sorted(names, key=height.get)


@replayed
@pytest.mark.parametrize(
    ("name", "headings"),
    [
        ("guides/tune", ["A first run"]),
        ("guides/tune", ["A small load"]),
        ("guides/trace", ["Read a trace", "Look closer", "Diffs"]),
    ],
)
def test_a_guides_commands_print_what_it_shows(name, headings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "traces").symlink_to(ROOT / "traces")
    sections = dict(each.split("\n", 1) for each in re.split(r"(?m)^#+ ", page(name))[1:])
    text, printed = "".join(sections[each] for each in headings), ""
    for file in re.findall(r"`(\w+\.(?:json|csv))`", text):
        (tmp_path / file).write_text("".join(blocks(text, file.partition(".")[2])))
    for line in "".join(blocks(text, "sh")).splitlines():
        words = shlex.split(line, comments=True)[1:]
        words += ["--json"] if words[0] == "view" else []  # there is no terminal
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed += result.stdout
    shown = "".join(blocks(text, "text")).splitlines()
    assert shown and [line for line in shown if line not in printed] == []
    for run in tmp_path.glob("runs/*"):
        assert ": incumbent #" in brief(run).text


@replayed
def test_the_example_of_commands_as_functions_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks(page("reference/functions"), "python")[-1], {})
    speedup, entries = map(float, capsys.readouterr().out.split())
    assert speedup > 1.2 and entries > 5
