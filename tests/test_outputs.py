"""Outputs go through links, pipes and devices, and a regular file is replaced whole."""

import errno
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from fa4opt.cli.output import emit
from fa4opt.core.errors import BadInput
from fa4opt.core.outputs import TRACE, require_outputs
from fa4opt.core.records import replacing
from fa4opt.runtime import tuned
from tests.conftest import EXPERIMENTS, RELEASED, SMALL_POOLS, TRACES


def write(path, text="new"):
    with replacing(path) as draft:
        draft.write_text(text)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_written(tmp_path, exists):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to("target")
    if exists:
        target.write_text("old")
    write(link)
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert sorted(tmp_path.iterdir()) == [link, target]


def test_a_pipe_stays_and_its_reader_gets_the_output(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe)
        assert (reader.read(), pipe.is_fifo()) == ("new", True)


def test_a_device_stays_and_is_written_to():
    screen, terminal = os.openpty()
    write(Path(os.ttyname(terminal)))
    assert os.read(screen, 10) == b"new"
    os.close(screen)
    os.close(terminal)


def test_a_file_that_the_shell_opened_is_appended_to(tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"before ")
        write(Path(f"/dev/fd/{log.fileno()}"))
        log.write(b" after")
    assert (tmp_path / "log").read_text() == "before new after"


def test_a_private_file_with_a_long_name_stays_private(tmp_path):
    (path := tmp_path / ("x" * 255)).touch(0o600)
    write(path)
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (0o600, "new")


def test_a_full_disk_names_the_output_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match=r"No space left.*out\.csv'$"), replacing(path) as draft:
        draft.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(BadInput, match="symbolic links"):
        write(tmp_path / "loop")


def test_a_trace_is_drawn_in_an_encoding_that_lacks_its_blocks(cli):
    command = cli.command("show", RELEASED / "b8s8192.fa4trace")
    full, narrow = (
        subprocess.check_output(command, env=cli.environment | {"PYTHONIOENCODING": name}).decode(
            name
        )
        for name in ("utf-8", "latin-1")
    )
    assert "██" in full and "##" in narrow and narrow.count("?") == full.count("?")
    assert [*map(len, narrow.splitlines())] == [*map(len, full.splitlines())]


def test_a_closed_stdout_is_a_clear_error(cli):
    command = ["sh", "-c", '"$@" >&-', "sh", *cli.command("knobs", "--json")]
    done = subprocess.run(command, env=cli.environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:23]) == (2, "error: stdout is closed")


def test_a_name_that_json_cannot_hold_is_a_clear_error():
    with pytest.raises(BadInput, match="not UTF-8"):
        emit(True, {"run": Path(os.fsdecode(b"caf\xe9"))})


def test_tuned_configs_are_saved_through_a_link_and_into_a_pipe(tmp_path, monkeypatch):
    first, second = tuned.stores()["shipped"][:2]
    (link := tmp_path / "link.json").symlink_to("shared/tuned.json")
    monkeypatch.setenv("FA4OPT_TUNED", str(link))
    tuned.save(first)
    tuned.save(second)
    assert link.is_symlink() and len(tuned.stores()["yours"]) == 2
    os.mkfifo(pipe := tmp_path / "pipe")
    monkeypatch.setenv("FA4OPT_TUNED", str(pipe))
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        tuned.save(first)
        assert tuned.Store.parse(reader.read(), pipe).entries == (first,)
    assert pipe.is_fifo() and not tuned.stores()["yours"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """One of each kind of stored data, under names that do and do not give it away."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FA4OPT_TUNED", "tuned")
    monkeypatch.setenv("FA4OPT_IDEAS", "ideas")
    shutil.copytree(EXPERIMENTS / "runs" / "ideas-launch", "run")
    shutil.copytree("run/patches", "ideas")
    shutil.copy("run/ledger.jsonl", "copy.txt")
    shutil.copy(SMALL_POOLS / "b8s8192.json", "pool")
    shutil.copy(TRACES / "decode-small-tuned.fa4trace", "trace")
    Path("link.html").symlink_to("run/ledger.jsonl")
    Path("batches.csv").write_text("shape,calls\nb1s128,3\n")
    Path("run/mix.json").unlink()
    Path("run/report.html").write_text("<!doctype html>")


@pytest.mark.parametrize(
    "name",
    [
        *("run/ledger.jsonl", "run/run.json", "run/mix.json", "run/patches/6db62aa980.patch"),
        *("link.html", "copy.txt", "pool", "tuned", "trace", "batches.csv"),
        "ideas/6db62aa980.patch",
    ],
)
def test_no_output_may_replace_stored_data(stored, name):
    with pytest.raises(BadInput, match="would be overwritten"):
        require_outputs(Path(name))


def test_an_output_may_replace_its_own_kind_but_not_its_input_or_another_output(stored):
    require_outputs(Path("run/report.html"), None, Path("run/new.csv"), Path(os.devnull))
    require_outputs(Path("trace"), kind=TRACE)
    with pytest.raises(BadInput, match="input"):
        require_outputs(Path("trace"), kind=TRACE, inputs=[Path("run/../trace")])
    with pytest.raises(BadInput, match="two exports"):
        require_outputs(Path("new"), Path("new").absolute())


@pytest.mark.parametrize(
    "words",
    [
        "trace --shape b8s8192 --device recorded -o",
        "show trace --export",
        "log run --html",
        "log run --csv",
        "log run --optuna",
        "log run --patch",
        "verify --markdown",
        "record --shape b1s64 --axis tile_n=64,128 -o",
    ],
)
@pytest.mark.parametrize("name", ["run/ledger.jsonl", "copy.txt", "tuned"])
def test_no_command_writes_over_a_ledger_or_the_tuned_configs(stored, inline_cli, words, name):
    shutil.copy(EXPERIMENTS / "tuned.json", "tuned")
    before = Path(name).read_bytes()
    assert name in inline_cli.error(*words.split(), name)
    assert Path(name).read_bytes() == before
