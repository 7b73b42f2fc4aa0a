"""Gives each finding and each step a line of the role's own code."""

from collections.abc import Mapping, Sequence

from fa4opt.binary.program import MERGE
from fa4opt.trace.executed import Executed, Span
from fa4opt.trace.findings import UNKNOWN, Loss
from fa4opt.trace.lanes import Lane
from fa4opt.trace.signals import signals_of

_OF_SCHEDULE = ("waves", "imbalance", "pairing", "splits", "launch")


def with_lines(lane: Lane, roles: Mapping[str, Executed]) -> Lane:
    if not (ran := roles.get(lane.role)):
        return lane
    places = {span.key: ran.heaviest([span]) for span in ran.parts["loop"]}
    steps = (step.but(lines=str(places.get(step.key) or step.lines)) for step in lane.steps)
    return lane.but(steps=tuple(steps))


def placed(loss: Loss, roles: Mapping[str, Executed]) -> Loss:
    worker = next((ran for ran in roles.values() if ran.computes), None)
    if not worker or loss.cause == UNKNOWN:
        return loss
    ran, spans = _about(loss, worker, roles)
    named = [span for span in spans if span.kind.name == loss.cause]
    loss = loss._replace(source=ran.heaviest(named or spans))
    if loss.kind == "stall" and named:
        for signal in signals_of(max(named, key=lambda span: span.cycles), ran, roles):
            if place := signal.ran.place(signal.op.offset):
                ended = f" The {signal.ran.role.name} arrives at its barrier at {place}."
                return loss._replace(evidence=loss.evidence + ended)
    return loss


def _about(
    loss: Loss, worker: Executed, roles: Mapping[str, Executed]
) -> tuple[Executed, Sequence[Span]]:
    """The role and the spans that a loss lies in."""
    loop, outside = worker.parts["loop"], worker.parts["outside"]
    loader = max(roles.values(), key=lambda ran: ran.rates["loop"] * bool(_loads(ran)))
    if loss.kind in _OF_SCHEDULE:  # the line at which work is taken, or else the CTA's first wait
        taking = [
            (ran, [span._replace(ops=[op])])
            for ran in roles.values()
            for spans in ran.parts.values()
            for span in spans
            for op in span.ops
            if op.name == "ATOMG" and not ran.computes
        ]
        return taking[0] if taking else (worker, [each for each in outside if each.kind.site][:1])
    if loss.kind == "ramp":
        return loader, loader.parts["outside"]
    if loss.kind == "bandwidth" and loss.cause != "slow consumer":
        return loader, _loads(loader) or loop
    if loss.kind == "merge":
        merging = [span for span in outside if span.kind.name == MERGE]
        return worker, merging or [span for span in outside if span.kind.name == "store"]
    if loss.kind == "boundary":
        return worker, outside
    waits = [span for span in loop if span.kind.name == loss.cause]
    return worker, waits or [
        span for span in loop if not span.kind.site and not span.kind.tensor
    ] or loop


def _loads(ran: Executed) -> list[Span]:
    return [span for span in ran.parts["loop"] if {"load", "load?"} & set(span.kind.does)]
