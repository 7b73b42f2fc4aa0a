"""What the specs of upstream's two passes share."""

from dataclasses import MISSING, fields
from pathlib import Path

from fa4opt.core.cards import ARCHS
from fa4opt.core.errors import BadInput
from fa4opt.judge.patches.unified import write_diff
from fa4opt.knobs import Config
from fa4opt.spec import Borrowed, KernelSpec
from fa4opt.workloads.attention import Attention

from . import package
from .edits import edited_files
from .plan import Plan

GRID_LIMITS = (2**31 - 1, 65535, 65535)


class Adapter(KernelSpec):
    arch: str
    folder: Path  # of the spec. A patched copy has upstream's files there too.
    files: tuple[str, ...]  # of upstream's, those that a patch may edit

    def borrowed(self) -> Borrowed:
        sources = (package.source(name, self.folder) for name in self.files)
        return Borrowed(home=package.HOME, files=tuple(sources))

    def check(self, workload: Attention, config: Config) -> None:
        grid = self.launch(workload, config, ARCHS[self.arch].sms).grid
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise BadInput(f"{workload.key} needs a grid of {grid}; CUDA allows {GRID_LIMITS}")

    def write_recipe(self, workload: Attention, plan: Plan, use: list[str]) -> str:
        """Python that makes the config and `use`s it, and then a diff for what no config can say.

        `patch` skips the text ahead of a diff.
        """
        config, (version, installed) = plan.config, package.installed()
        kind, registers = type(config).__name__, type(config.registers).__name__
        settings = [
            f"    {field.name}={getattr(config, field.name)!r},"
            for field in fields(config)
            if field.default is MISSING or getattr(config, field.name) != field.default
        ]
        code = [
            f"# {workload.key} on {self.arch}, with {package.DISTRIBUTION} {version}",
            f"from flash_attn.cute.config import {kind}, {registers}",
            "",
            *(f"config = {kind}(", *settings, ")", *use),
        ]
        before = {name: (installed / name).read_text() for name in self.files}
        after = {path.name: path.read_text() for path in self.borrowed().files}
        if diff := write_diff(before, after | edited_files(plan), package.HOME):
            code += ["", "# It also needs this patch: run `patch -p1` beside your flash_attn/."]
        return "\n".join(code) + "\n" + diff
