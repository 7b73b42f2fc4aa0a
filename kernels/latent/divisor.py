"""Division by a number that the host knows. The GPU's own takes some 150 cycles, and a CTA needs
several in a row before it can load its first key."""

from typing import NamedTuple

from cutlass import Int32, Uint32

from ..lib import ptx


class Divisor(NamedTuple):
    value: Int32
    inverse: Uint32  # times 2^32, and a little too small

    @staticmethod
    def of(value: Int32) -> "Divisor":
        return Divisor(Int32(value), Uint32(2**32 - 1) // Uint32(value))

    def into(self, number: Int32) -> tuple[Int32, Int32]:
        """`divmod(number, value)`. Under 2^31, the first guess is at most 1 too small."""
        guess = ptx.pure("mul.hi.u32 {$w0}, {$r0}, {$r1};", Int32, number, self.inverse)
        quotient = guess + Int32(number - guess * self.value >= self.value)
        return quotient, number - quotient * self.value

    def covering(self, number: Int32) -> Int32:
        """The quotient, rounded up."""
        return self.into(number + (self.value - 1))[0]
