"""A report of the memory checker's is never taken for a milder one."""

import pytest

from fa4opt.core.errors import KernelFailed
from fa4opt.device.tools import read_memcheck


def report(*lines):
    return "\n".join(f"========= {line}" for line in ("COMPUTE-SANITIZER", *lines))


def test_an_unsupported_access_is_a_fault_and_an_unsupported_device_is_not():
    assert "does not support" in read_memcheck(report("Error: Device not supported."))
    fault = report("Operation not supported on this address space", "    at attention+0x70")
    with pytest.raises(KernelFailed, match="address space"):
        read_memcheck(fault)
