"""The error budget."""

from collections.abc import Sequence

from fa4opt.core.records import Record

RATIO_LIMIT = 2.0
LSE_LIMIT = 2e-4
# FP8's floor is the root mean square of the relative error of rounding to e4m3, which is what
# rounding the weights costs the output. docs/internals/judge.md explains these three.
FP8_FLOOR = 0.0265
FP8_RATIO_LIMIT = 1.5
FP8_LSE_LIMIT = 2**-4

# The names of the cases whose errors a report gives apart.
TARGET, CAPTURED, NONZERO_MEAN = "target", "captured inputs", "the target with V of non-zero mean"


class Output(Record):
    """One result of a call, and the largest error that it may have, in its family's measure."""

    name: str
    budget: float
    optional: bool = False  # some workloads of the family lack it
    complaint: str = "{name} is off by {error:.3g}; the limit is {budget:g}"


ATTENTION_OUTPUTS = (
    Output(
        name="out",
        budget=RATIO_LIMIT,
        complaint="the error is {error:.3g}x the rounding floor; the limit is {budget:g}x",
    ),
    Output(
        name="lse",
        budget=LSE_LIMIT,
        optional=True,
        complaint="LSE is off by {error:.2g}; the limit is {budget:g}",
    ),
)
FP8_OUTPUTS = (
    ATTENTION_OUTPUTS[0].but(budget=FP8_RATIO_LIMIT),
    ATTENTION_OUTPUTS[1].but(budget=FP8_LSE_LIMIT),
)


class Errors(Record):
    """Forward attention fills in the first three fields. All else fills in `outputs`."""

    ratio: float = 0  # the error's norm over the floor's, for the whole output
    block_ratio: float = 0  # the same, for the worst block of rows
    lse: float | None = None
    non_finite: int
    stray_writes: int
    outputs: dict[str, float] = {}  # by the output's name
    relative: float | None = None  # a forward pass's error in O, as a share of the truth's norm

    def by_output(self) -> dict[str, float]:
        if self.outputs:
            return self.outputs
        lse = {} if self.lse is None else {"lse": self.lse}
        return {"out": max(self.ratio, self.block_ratio)} | lse


class CaseResult(Record):
    case: str
    errors: Errors
    repeatable: bool = True
    inputs_intact: bool = True
    budgets: tuple[Output, ...] = ()  # of the case's family; attention's if there are none

    def failure(self) -> str | None:
        errors = self.errors
        if not self.inputs_intact:
            return "the kernel changed its inputs"
        if errors.non_finite:
            return f"{errors.non_finite} output values are NaN, infinite or were never written"
        if errors.stray_writes:
            return f"{errors.stray_writes} values were written outside the output"
        if excess := self._over_budget():
            return excess
        if not self.repeatable:
            return "repeated launches gave different bits"
        return None

    def _over_budget(self) -> str | None:
        measured = dict(self.errors.by_output())
        for output in self.budgets or ATTENTION_OUTPUTS:
            error = measured.pop(output.name, None)
            if error is None and not output.optional:
                return f"the error of {output.name} was not measured"
            if error is not None and error > output.budget:
                return output.complaint.format(name=output.name, error=error, budget=output.budget)
        return f"{', '.join(measured)} has no error budget" if measured else None


class GateReport(Record):
    cases: int
    ratio: float  # the worst of all cases
    lse: float | None
    failure: str | None
    outputs: dict[str, float] = {}  # the worst errors of a family other than attention
    # A forward pass's error in O, as a share of the truth's norm: in the worst case, on the timed
    # inputs, and in FP8 on their lengths with V of non-zero mean.
    error: float | None = None
    target_error: float | None = None
    nonzero_mean_error: float | None = None

    def held_to(self, max_error: float | None) -> "GateReport":
        """The same report under a user's tighter budget, if there is one."""
        if (
            self.failure
            or max_error is None
            or (self.error is not None and self.error <= max_error)
        ):
            return self
        error = "was not measured" if self.error is None else f"is {self.error:.2%}"
        return self.but(failure=f"the error {error}, and --max-error is {max_error:.2%}")


def judge_cases(results: Sequence[CaseResult]) -> GateReport:
    failures = (f"{result.case}: {why}" for result in results if (why := result.failure()))
    lse = [result.errors.lse for result in results if result.errors.lse is not None]
    worst: dict[str, float] = {}
    for result in results:
        for name, error in result.errors.outputs.items():
            worst[name] = max(error, worst.get(name, error))
    # Companions come later, and their cases have the same names.
    relative = {result.case: result.errors.relative for result in reversed(results)}
    shares = [result.errors.relative for result in results if result.errors.relative is not None]
    return GateReport(
        cases=len(results),
        ratio=round(max(max(r.errors.ratio, r.errors.block_ratio) for r in results), 3),
        lse=max(lse, default=None),
        failure=next(failures, None),
        outputs=worst,
        error=max(shares, default=None),
        target_error=relative.get(CAPTURED, relative.get(TARGET)),
        nonzero_mean_error=relative.get(NONZERO_MEAN),
    )
