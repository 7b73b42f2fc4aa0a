"""Workloads. The loop, the ledger and the tracer know only the names here."""

from fa4opt.workloads.families import parse_workload
from fa4opt.workloads.interfaces import Case, Problem, Workload

__all__ = ["Case", "Problem", "Workload", "parse_workload"]
