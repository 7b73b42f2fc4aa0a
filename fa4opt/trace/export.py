"""A trace as a file for ui.perfetto.dev."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TracePacket, TrackEvent
from perfetto.trace_builder.proto_builder import StreamingTraceProtoBuilder

from fa4opt.core.records import replacing
from fa4opt.trace.model import Trace
from fa4opt.trace.tables import without_overlap


def write_perfetto(trace: Trace, path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        write, numbers = StreamingTraceProtoBuilder(file).write_packet, count(1)

        def track(name: str, parent: int | None = None) -> int:
            uuid = next(numbers)
            write(TracePacket(track_descriptor={"uuid": uuid, "name": name, "parent_uuid": parent}))
            return uuid

        def event(on: int, ns: int, kind: int, name: str | None = None) -> None:
            what = {"type": kind, "track_uuid": on, "name": name}
            write(TracePacket(timestamp=ns, trusted_packet_sequence_id=1, track_event=what))

        for index, launch in enumerate(trace.launches, 1):
            name = f"{trace.header.kernel} {trace.header.shape}, launch {index}."
            root = track(" ".join([name, *launch.header.fidelity.warnings()]))
            sms = {sm: track(f"SM {sm:03}", root) for sm in np.unique(launch.ctas["sm"]).tolist()}
            for sm, title, spans in _rows(launch):
                # Perfetto drops spans that overlap on one track.
                for number, layer in enumerate(without_overlap(spans), 1):
                    on = track(title if number == 1 else f"{title} ({number})", sms[sm])
                    for start, end, name in layer:
                        event(on, start, TrackEvent.TYPE_SLICE_BEGIN, name)
                        event(on, end, TrackEvent.TYPE_SLICE_END)


def _rows(launch: Trace) -> Iterator[tuple[int, str, list[tuple[int, int, str]]]]:
    ctas, tiles = launch.to_pandas("ctas"), launch.to_pandas("tiles")
    for frame in (
        ctas.assign(role="CTAs", name="CTA " + ctas["cta"].astype(str)),
        tiles.assign(role="tiles", name="tile " + tiles["tile"].astype(str)),
        replace(launch, later=()).to_pandas(),
    ):
        for (sm, title), rows in frame.groupby(["sm", "role"], observed=True):
            start, end = (rows[edge].round().astype(int) for edge in ("start_ns", "end_ns"))
            yield int(sm), str(title), list(zip(start, end, rows["name"], strict=True))
