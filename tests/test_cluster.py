"""A sweep on a Ray cluster, with real compiles and recorded timings."""

import json
import secrets
import socket
import subprocess
import sys
import tempfile
import time

import pytest

from fa4opt.ledger.entries import read_entries
from tests.conftest import ROOT, SMALL_POOLS

pytest.importorskip("ray")

# The first makes Ray bind every server to 127.0.0.1.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


@pytest.fixture
def cluster(cli, tmp_path):
    """Its nodes have a cache apart from the driver's, as other machines would."""
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # socket paths have a short limit
        cli.environment |= LOOPBACK | {"RAY_TMPDIR": short, "FA4OPT_POOLS": str(SMALL_POOLS)}
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.ray_cluster"],
            cwd=ROOT,
            env=cli.environment | {"FA4OPT_CACHE": str(tmp_path / "nodes")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            ready = next(line for line in process.stdout if line.startswith("ready"))
            yield process, *ready.split()[1:]
        finally:
            process.stdin.close()
            process.wait(60)


def test_a_sweep_finishes_although_a_node_is_killed_midway(cli, cluster, tmp_path):
    process, address, doomed = cluster
    words = ("search", "--ray", address, "--device", "recorded", "--shape", "b32s1024-causal")
    sweep = subprocess.Popen(
        cli.command(*words, "--trials", 7, "--out", "run", "--json"),
        cwd=tmp_path,
        env=cli.environment | {"FA4OPT_CACHE": str(tmp_path / "driver")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    ledger, card = tmp_path / "run" / "ledger.jsonl", f"node {doomed[:6]} replay"
    try:
        while not (ledger.exists() and any(e.card == card for e in read_entries(ledger)[1:])):
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.1)
        print(file=process.stdin, flush=True)
        output, progress = sweep.communicate(timeout=400)
    finally:
        sweep.kill()
    assert sweep.returncode == 0, progress
    assert f"Going on without {card}" in progress
    assert output.startswith("{"), output
    (result,) = json.loads(output)["results"]
    assert (result["trials"], result["interval"][0] > 1.4) == (7, True)
    entries = read_entries(ledger)
    assert len({str(entry.config) for entry in entries if entry.stage == "trial"}) == 8
    built = {path.parent.name for path in tmp_path.glob("driver/*/kernel.cubin")}
    assert len(built) >= 8
    assert built <= {path.name for path in (tmp_path / "nodes").iterdir()}


def test_a_wrong_address_is_refused_at_once(cli):
    assert "takes HOST:PORT" in cli.error("search", "--ray", "local")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no Ray cluster answers" in cli.error("search", "--ray", address, status=1)
