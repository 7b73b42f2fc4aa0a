"""An agent's look at its own patch, ahead of a verdict."""

import pytest

from fa4opt.agent.brief import make_brief
from fa4opt.agent.idea import Idea
from fa4opt.commands.ideas import look_at
from fa4opt.commands.session import Request
from fa4opt.ledger.run import entries_in
from fa4opt.workloads import parse_workload
from tests.conftest import patch_of

pytestmark = pytest.mark.gpu


def test_a_look_shows_a_patchs_lines_and_gives_the_brief_its_slopes(tmp_path):
    request = Request(tmp_path / "run", [parse_workload("b2s4096")], device="cuda")
    patch = patch_of(("../lib/steps.py", "self.products.wait(leave)", "self.products.wait()"))
    incumbent = look_at(request, None, "whatif")
    patched = look_at(request, Idea(why="drain the products", patch=patch), "source")
    assert "slope" in incumbent.text and "Nothing to gain in" in make_brief(request.folder).text
    assert "steps.py:" in patched.text and patched.path != incumbent.path
    assert len(entries_in(request.folder)) == 1
