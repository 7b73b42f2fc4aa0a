"""The calls by which the backends show a query later keys. Read backwards, those are causal."""

from dataclasses import replace

from fa4opt.workloads.features import Features


def calls_for_images(layer: Features) -> list[Features]:
    """What a layer calls in a step that has an image."""
    return [replace(layer, lse=True), layer.further_call(page_size=0, window=0)]


def calls_around(layer: Features, reach: int) -> list[Features]:
    """For a window of `reach` keys on either side."""
    earlier = replace(layer, causal=True, window=reach + 1, lse=True)
    return [earlier, earlier.further_call(window=reach)] if reach else [earlier]
