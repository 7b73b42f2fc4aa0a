"""`verify` on real changes to the dense kernel."""

import pytest

from fa4opt.commands.verifying import verify
from fa4opt.kernel import Kernel
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import parse_workload
from tests.test_verify import commit, copy_of

pytestmark = pytest.mark.gpu

SHAPE = "b32s1024-causal"
# The file, its text before and after, and the verdict. Eight idle SMs cost an H100 about 3%.
CHANGES = {
    "unchanged": ("roles.py", "class Producer", "class Producer", "same"),
    "one key too many": ("geometry.py", "seqlen_q - 1 - query", "seqlen_q - 2 - query", "wrong"),
    "eight idle SMs": ("spec.py", "min(ctas, sms -", "min(ctas, sms - 8 -", "slower"),
}


def changed(name, repository):
    folder = copy_of("kernels/hopper", repository / "mine")
    shipped = config_for(Kernel.named("hopper"), parse_workload(SHAPE))
    with (folder / "spec.py").open("a") as spec:  # a copy has no tuned configs
        spec.write(f"SPEC.default = lambda workload: {shipped}\n")
    commit(repository)
    file, before, after, _ = CHANGES[name]
    text = (folder / file).read_text()
    assert text.count(before) == 1
    (folder / file).write_text(text.replace(before, after))
    return folder


@pytest.mark.parametrize("name", CHANGES)
def test_only_an_unchanged_kernel_passes(name, tmp_path):
    found = verify(shapes=[SHAPE], kernel=str(changed(name, tmp_path)))
    (result,) = found.results
    print(name, result.verdict, result.detail, result.timing and result.timing.gain_pct)
    assert result.verdict == CHANGES[name][3]
    assert found.passed == (name == "unchanged")
    if result.verdict == "slower":
        assert result.timing.gain_pct > -5
