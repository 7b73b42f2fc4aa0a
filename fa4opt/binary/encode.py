"""The few instructions that probes are made of, as 128-bit words.

Bits 0-11 hold the opcode, 12-15 the guard, 16-23 Rd, 24-31 Ra, 32-63 Rb or an immediate, and
64-71 Rc. From bit 105 on is the scheduling that the hardware leaves to the compiler. Hopper and
Blackwell encode these alike, but for the number of URZ.
"""

INSTRUCTION = 16  # bytes
RZ, PT = 255, 7
NOT = 8  # added to a predicate
ALL_SCOREBOARDS = 0b111111
THREAD_ID, BLOCK_ID, SM_ID = 0x21, 0x25, 0x43  # special registers; y and z follow x
CLUSTER_RANK = 0x88

_NONE = 7


def _field(word: int, low: int, width: int, value: int) -> int:
    mask = (1 << width) - 1
    return word & ~(mask << low) | (value & mask) << low


def _word(opcode: int, high: int, d: int = 0, a: int = 0, b: int = 0) -> int:
    return high << 64 | (b & 0xFFFFFFFF) << 32 | a << 24 | d << 16 | PT << 12 | opcode


def timed(word: int, stall: int, wait: int = 0, writes: int = _NONE, reads: int = _NONE) -> int:
    """Add scheduling: cycles to the next instruction, a mask of scoreboards to wait for first, and
    the scoreboards that track this one's result and its reading of its operands."""
    return _field(with_stall(word, stall), 110, 16, writes | reads << 3 | wait << 6)


def with_stall(word: int, stall: int) -> int:
    """The bit above the count asks the scheduler to stay with this warp through a short stall."""
    return _field(word, 105, 5, stall | (stall <= 2) << 4)


def guarded(word: int, predicate: int) -> int:
    return _field(word, 12, 4, predicate)


def guard_of(word: int) -> int:
    return word >> 12 & 15


def wait_mask(word: int) -> int:
    return word >> 116 & ALL_SCOREBOARDS


def signalled(word: int) -> set[int]:
    """The scoreboards that count this instruction's result or its reading of its operands."""
    return {word >> 110 & 7, word >> 113 & 7} - {_NONE}


def with_immediate(word: int, value: int) -> int:
    return _field(word, 32, 32, value)


def without_reuse(word: int) -> int:
    return _field(word, 122, 4, 0)


def retarget(word: int, name: str, at: int, target: int) -> int:
    distance = target - (at + INSTRUCTION)
    if name == "BSSY":
        return _field(word, 34, 30, distance >> 2)
    return _field(_field(word, 16, 8, distance >> 2), 34, 48, distance >> 10)


def nop() -> int:
    return _word(0x918, 0)


def skip(instructions: int) -> int:
    return retarget(_word(0x947, 0x3800000), "BRA", 0, (1 + instructions) * INSTRUCTION)


def trap() -> int:
    return _word(0x95C, 0x300000, b=4)


def read_clock(d: int) -> int:
    return _word(0x805, 0x5000, d)


def read_global_timer(pair: int) -> int:
    return _word(0x805, 0x15200, pair)


def read_special(d: int, register: int) -> int:
    return _word(0x919, register << 8, d)


def move(d: int, value: int) -> int:
    return _word(0x802, 0xF00, d, b=value)


def uniform_move(uniform: int, value: int) -> int:
    return _word(0x882, 0, uniform, b=value)


def from_uniform(d: int, uniform: int) -> int:
    return _word(0xC02, 0x8000F00, d, b=uniform)


def to_uniform(uniform: int, a: int) -> int:
    return _word(0x2CA, 0xE0000, uniform, a)


def add(d: int, a: int, value: int) -> int:
    return _word(0x810, 0x7FFE0FF, d, a, value)


def uniform_add(uniform: int, value: int, zero: int) -> int:
    return _word(0x890, 0xFFFE000 | zero, uniform, uniform, value)


def at_least_zero(d: int, uniform: int) -> int:
    return _word(0xC48, 0xFFE0100, d, RZ, uniform)


def register_at_least_zero(d: int, a: int) -> int:
    return _word(0x248, 0x7FE0100, d, RZ, a)


def multiply_add(d: int, a: int, value: int, c: int) -> int:
    return _word(0x824, 0x78E0200 | c, d, a, value)


def wide_multiply_add(pair: int, a: int, value: int, onto: int | None = None) -> int:
    """pair = onto + a * value, in 64 bits. `onto` is by default the pair itself."""
    return _word(0x825, 0x78E0000 | (pair if onto is None else onto), pair, a, value)


def shift_right(d: int, a: int, bits: int) -> int:
    return _word(0x819, 0x11600 | a, d, RZ, bits)


def uniform_shift_right(uniform: int, source: int, bits: int, zero: int) -> int:
    return _word(0x899, 0x8011600 | source, uniform, zero, bits)


def tag(register: int, byte: int) -> int:
    """register = register << 8 | byte"""
    return _word(0x811, 0x78E40FF, register, register, byte)


def mask(d: int, a: int, value: int) -> int:
    return _word(0x812, 0x78EC0FF, d, a, value)


def below(predicate: int, a: int, value: int, also: int = PT) -> int:
    """predicate = a < value, unsigned, and `also`"""
    return _word(0x80C, 0x701070 | predicate << 17 | also << 23, 0, a, value)


def positive(predicate: int, register: int, uniform: bool) -> int:
    """predicate = 0 < register"""
    high = 0x3F01270 & ~(7 << 17) | predicate << 17
    return _word(0xC0C if uniform else 0x20C, high | uniform << 27, 0, RZ, register)


def load_shared(d: int, address: int, base: int = RZ) -> int:
    return _word(0x984, 0x800, d, base, address << 8)


def store_pair(base: int, a: int, offset: int, pair: int) -> int:
    """Write 8 bytes to the uniform pair `base`, plus register `a`, plus `offset`."""
    return _word(0x986, 0x8100B00 | base, 0, a, offset << 8 | pair)


def store_pair_at(address: int, offset: int, pair: int, zero: int) -> int:
    """Write 8 bytes to the register pair `address`, plus `offset`. `zero` is URZ."""
    return _word(0x986, 0xC100B00 | zero, 0, address, offset << 8 | pair)
