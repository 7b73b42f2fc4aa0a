"""Names for the products and mbarriers of a kernel that has no labels, from what follows them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import networkx as nx

from fa4opt.binary import work
from fa4opt.binary.flow import Code, Wait, literal_offset
from fa4opt.binary.sass import Instruction
from fa4opt.spec import Labels

REACH = 120  # instructions after a wait in which its purpose must show
FORWARD = {"PV": "tnspB", "QK": ""}  # of 16-bit operands, only V is read transposed


def guessed_labels(code: Code, graph: nx.DiGraph, waits: Sequence[Wait]) -> Labels:
    """For Hopper. A barrier whose waits do not agree on what it guards keeps its address."""
    products = [each for each in code.values() if work.is_product(each)]
    transposed = {FORWARD["PV"] in each.operands for each in products}
    does = work.describe(list(code.values()), (), Labels())[1]
    # A backward pass takes exponentials too, but looks for no maximum.
    forward = transposed == {True, False} and {"max", "exp"} <= set(does)
    labels = Labels(products=FORWARD if forward else {})

    heads = {wait.head for wait in waits if wait.kind == "mbarrier"}
    uses: dict[int, list[tuple[Wait, Instruction]]] = defaultdict(list)
    for wait in waits:
        if wait.kind == "mbarrier" and (use := _first_use(code, graph, wait, heads)):
            uses[literal_offset(wait.blocker)].append((wait, use))
    names = {}
    for offset, seen in uses.items():
        if offset and all(work.is_product(use) for _, use in seen):
            names[offset] = _operand({work.product_name(use, labels) for _, use in seen}, offset)
    # Ahead of the first QK, the wait for K follows straight on the one for Q.
    for wait in waits:
        offset = literal_offset(wait.blocker)
        if forward and wait.kind == "mbarrier" and offset and offset not in uses:
            following = _first_use(code, graph, wait, heads, waits_count=True)
            if following and names.get(literal_offset(following)) == "wait K":
                names[offset] = "wait Q"
    taken = Counter(names.values())  # two rings cannot both be K's
    names = {at: name if taken[name] == 1 else _operand(set(), at) for at, name in names.items()}
    for offset, seen in uses.items():
        if offset and not any(work.is_product(use) for _, use in seen):
            names[offset] = _slot([use for _, use in seen], names, offset)
    return labels.but(mbarriers=names)


def name_by_use(code: Code, graph: nx.DiGraph, wait: Wait, waits: Iterable[Wait]) -> str:
    """For a barrier whose whole address is in a register, so that no constant tells which it is."""
    heads = {each.head for each in waits if each.kind == "mbarrier"}
    if not (use := _first_use(code, graph, wait, heads)):
        return "wait mbarrier"
    return "wait operand" if work.is_product(use) else "wait slot"


def _first_use(
    code: Code, graph: nx.DiGraph, wait: Wait, heads: set[int], waits_count: bool = False
) -> Instruction | None:
    """The nearest product or start of a load, short of any other mbarrier wait."""
    seen, front = set(wait.body), list(wait.body)
    for _ in range(REACH):
        front = [at for at in dict.fromkeys(w for at in front for w in graph[at]) if at not in seen]
        seen.update(front)
        for each in (code[at] for at in front):
            if work.is_product(each) or _starts_load(each):
                return each
            if waits_count and each.offset in heads:
                return each
        front = [at for at in front if at not in heads]
    return None


def _starts_load(each: Instruction) -> bool:
    """An arrival that says how many bytes to expect comes just ahead of their copy."""
    expects = each.opcode == "SYNCS.ARRIVE.TRANS64" and not re.search(r", RZ$", each.operands)
    return expects or each.name in ("UTMALDG", "UBLKCP", "LDGSTS")


def _operand(products: set[str], offset: int) -> str:
    named = {"QK": "wait K", "PV": "wait V"}.get(products.pop()) if len(products) == 1 else None
    return named or f"wait operand {offset:#x}"


def _slot(loads: Sequence[Instruction], names: Mapping[int, str], offset: int) -> str:
    filled = {names.get(literal_offset(each)) for each in loads if each.name == "SYNCS"}
    name = filled.pop() if len(filled) == 1 else None
    return f"{name} slot" if name in ("wait Q", "wait K", "wait V") else f"wait slot {offset:#x}"
