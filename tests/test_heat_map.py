"""`show --grid`."""

import numpy as np
import pytest
from typer.testing import CliRunner

from fa4opt.cli import app
from fa4opt.core.errors import BadInput
from fa4opt.render.heat_map import heat_map
from fa4opt.trace.file import load_trace
from fa4opt.trace.model import Trace
from fa4opt.trace.tables import covered, take
from tests.conftest import TRACES

UNEVEN = TRACES / "faults" / "linear-order.fa4trace"


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
@pytest.mark.parametrize("path", [UNEVEN, TRACES / "b8s8192-tuned.fa4trace"], ids=lambda p: p.stem)
def test_the_grid_fits_one_screen(path, size):
    terminal = {"COLUMNS": str(size[0]), "LINES": str(size[1])}
    lines = CliRunner().invoke(app, ["show", str(path), "--grid"], env=terminal).stdout.splitlines()
    assert size[1] / 2 < len(lines) < size[1] and max(map(len, lines)) == size[0]


def test_each_sm_is_drawn_until_it_finishes_with_the_slowest_last():
    trace = load_trace(UNEVEN)
    drawn, ctas = heat_map(trace, 112, 200), trace.ctas
    for sm, line in drawn.line_of.items():
        share = ctas["end_ns"][ctas["sm"] == sm].max() / ctas["end_ns"].max()
        assert len(drawn.lines[line].plain.rstrip()) - 12 == pytest.approx(100 * share, abs=1)
    assert len(drawn.line_of) == 132
    assert drawn.lines[-3].plain.startswith(f"SM {ctas['sm'][ctas['end_ns'].argmax()]} ")
    with pytest.raises(BadInput, match="the window is outside 0:"):
        heat_map(trace, 80, 24, (1e6, 2e6))


def test_sms_that_got_no_cta_are_drawn_idle():
    trace = load_trace(UNEVEN)
    ctas, tiles = (take(table, table["cta"] < 33) for table in (trace.ctas, trace.tiles))
    rows = [line.plain for line in heat_map(Trace(trace.header, ctas, tiles, {}), 80, 16).lines]
    assert [row.strip() for row in rows].count("unused") == 9


def test_coverage_splits_intervals_at_the_edges_and_weighs_them():
    start, end, edges = np.array([5.0, 0]), np.array([25.0, 12]), np.array([0.0, 10, 20, 30])
    assert covered(start, end, edges).tolist() == [15, 12, 5]
    assert covered(start, end, edges, np.array([2, 0])).tolist() == [10, 20, 10]
