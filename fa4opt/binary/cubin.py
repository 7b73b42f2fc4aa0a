"""The ELF container of a cubin, as seen from one of its kernels."""

import hashlib
import io
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from elftools.elf.elffile import ELFFile

from fa4opt.binary.encode import INSTRUCTION
from fa4opt.core.errors import BadInput
from fa4opt.core.records import read_bytes
from fa4opt.core.symbols import kernel_name

MAX_BYTES = 64 * 2**20
MAX_SECTIONS = 4096
GROWTH_STEP = 1024  # the largest alignment of any later section

_SIZED = 4  # the .nv.info format whose records have a payload
_BLOCK_SIZE, _FRAME_SIZE, _REGISTER_COUNT, _JUMP_TABLES = 0x10, 0x11, 0x2F, 0x34
_MOST_THREADS = 0x05
_ENTRY = 0x10  # in a symbol's st_other: it is a kernel, and no device function
_READABLE = 100  # characters of a symbol
_LISTED_KERNELS = 12
_CUDA_13_ABI = 8  # of the ELF container
# Attributes that list code offsets: the size of one record, and where the offset is in it.
_CODE_OFFSETS = {
    0x1C: (4, 0),
    0x28: (4, 0),
    0x31: (4, 0),
    0x39: (16, 0),
    0x40: (12, 0),
    0x44: (8, 0),
    0x46: (4, 0),
    0x55: (8, 4),
}
# Attributes with a payload that is known to hold no code offset.
_NO_OFFSETS = {0x05, 0x0A, 0x10, 0x11, 0x12, 0x17, 0x1E, 0x29, 0x2F, 0x36, 0x37, 0x3D, 0x66}
_NO_OFFSETS |= {0x0F, 0x23, 0x3F, 0x45, 0x4F, _JUMP_TABLES}  # the tables are moved on their own


class NoSuchKernel(BadInput):
    pass


class Cubin:
    def __init__(self, data: bytes, name: object = "the cubin", pattern: str | None = None) -> None:
        """`pattern` picks one of several kernels: its whole symbol, or a regular expression."""
        self.data, self.name = data, name
        try:
            self._parse(pattern)
        except BadInput:
            raise
        except Exception as error:  # pyelftools raises many kinds on damaged input
            raise BadInput(f"{name} is not a valid cubin: {error or 'it is damaged'}") from None

    @classmethod
    def read(cls, path: Path, pattern: str | None = None) -> Self:
        return cls(read_bytes(path, "cubin", MAX_BYTES), path, pattern)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cubin) and (self.data, self.kernel) == (other.data, other.kernel)

    def __hash__(self) -> int:
        return hash((self.data, self.kernel))

    @property
    def code_sha256(self) -> str:
        """Of the instructions alone, so names and source lines do not change it."""
        return hashlib.sha256(self.code).hexdigest()

    @property
    def for_nvdisasm(self) -> bytes:
        """nvdisasm 13 follows the flow of code only under CUDA 13's header. The older format has
        the same instructions and attributes, so a copy of it gets that header."""
        if self.abi_version >= _CUDA_13_ABI:
            return self.data
        data = bytearray(self.data)
        data[7:9] = 0x41, _CUDA_13_ABI  # EI_OSABI and EI_ABIVERSION
        struct.pack_into("<I", data, 0x14, 1)  # e_version
        struct.pack_into("<I", data, 0x30, 0x0600_0004 | (self._elf["e_flags"] & 0xFF) << 8)
        return bytes(data)

    @property
    def old_arch(self) -> str | None:
        """In the format of CUDA 12 and earlier, the architecture is in the header's flags."""
        flags = self._elf["e_flags"]
        suffix = "a" if flags & 0x800 else ""
        return f"sm_{flags & 0xFF}{suffix}" if self.abi_version < _CUDA_13_ABI else None

    def _parse(self, pattern: str | None) -> None:
        elf = self._elf = ELFFile(io.BytesIO(self.data))
        if elf["e_machine"] != "EM_CUDA":
            raise ValueError(f"it is an ELF file for {elf['e_machine']}")
        self.abi_version: int = elf["e_ident"]["EI_ABIVERSION"]
        if max(elf.num_sections(), elf.num_segments()) > MAX_SECTIONS:
            raise ValueError(f"it has over {MAX_SECTIONS} sections")
        self._sections, self._segments = list(elf.iter_sections()), list(elf.iter_segments())
        for section in self._sections:
            end = section["sh_offset"] + section["sh_size"]
            if section["sh_type"] != "SHT_NOBITS" and end > len(self.data):
                raise ValueError("it is cut short")
        self._table = elf.get_section_by_name(".symtab")
        self._symbols = list(self._table.iter_symbols())
        kernels = {
            symbol.name: index
            for index, symbol in enumerate(self._symbols)
            if self.data[self._symbol_place(index) + 5] & _ENTRY and symbol["st_size"]
        }
        self.kernel = self._choose(list(kernels), pattern)
        self.symbol_index = kernels[self.kernel]
        text_index = self._symbols[self.symbol_index]["st_shndx"]
        self._text = self._sections[text_index]
        # The kernel's own symbol, its section's, and those of the subroutines that follow it.
        self._inside = {i: s for i, s in enumerate(self._symbols) if s["st_shndx"] == text_index}
        self.code: bytes = self._text.data()
        if not self.code or len(self.code) % INSTRUCTION:
            raise ValueError("its code is not a whole number of instructions")
        self._attributes = list(self._read_attributes())
        self.registers = self._function_value(_REGISTER_COUNT)
        self.frame_bytes = self._function_value(_FRAME_SIZE)
        static = elf.get_section_by_name(f".nv.shared.{self.kernel}")
        self.dynamic_shared_start: int = static["sh_size"] if static is not None else 0
        tables = elf.get_section_by_name(f".nv.constant2.{self.kernel}")
        self.constants: bytes = tables.data() if tables is not None else b""  # c[0x2]
        self._constants_place = tables["sh_offset"] if tables is not None else 0
        sizes = (self._words(at, 3) for kind, at, _ in self._attributes if kind == _BLOCK_SIZE)
        self.block = next(sizes, None)  # if the kernel insists on one
        limits = (self._words(at, 3) for kind, at, _ in self._attributes if kind == _MOST_THREADS)
        self.largest_block = next(limits, None)  # if it was compiled with launch bounds
        self._jump_tables = list(self._read_jump_tables())
        self.jump_targets = {branch: targets for _, branch, targets in self._jump_tables}

    def _choose(self, kernels: Sequence[str], pattern: str | None) -> str:
        if not kernels:
            raise BadInput(f"{self.name} holds no kernel")
        if pattern in kernels:
            return str(pattern)
        numbers = {kernel: f"#{n}" for n, kernel in enumerate(sorted(kernels), 1)}
        if numbered := [kernel for kernel in kernels if numbers[kernel] == pattern]:
            return numbered[0]
        try:
            matches = [kernel for kernel in kernels if re.search(pattern or "", kernel)]
        except re.error as error:
            raise BadInput(f"{pattern!r} is not a regular expression: {error}") from None
        if len(matches) == 1:
            return matches[0]
        # Instances of one template differ somewhere in hundreds of characters.
        shown = [
            f"'{numbers[each]}' ({kernel_name(each)})" if len(each) > _READABLE else each
            for each in sorted(matches or kernels)
        ]
        listing = ", ".join(shown[:_LISTED_KERNELS] + (["..."] if shown[_LISTED_KERNELS:] else []))
        if not matches:
            raise NoSuchKernel(f"no kernel of {self.name} matches {pattern!r}; it holds: {listing}")
        which = f" that match {pattern!r}" if pattern else ""
        raise BadInput(
            f"{self.name} holds {len(matches)} kernels{which}; pick one with -k REGEX: {listing}"
        )

    def _symbol_place(self, index: int) -> int:
        return int(self._table["sh_offset"] + index * self._table["sh_entsize"])

    def _words(self, at: int, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}I", self.data, at)

    def _read_attributes(self) -> Iterator[tuple[int, int, int]]:
        """The id, file position and size of each payload in .nv.info."""
        for section in self._sections:
            if section.name in (".nv.info", f".nv.info.{self.kernel}"):
                at, end = section["sh_offset"], section["sh_offset"] + section["sh_size"]
                while at < end:
                    form, attribute, size = struct.unpack_from("<BBH", self.data, at)
                    at += 4
                    if form == _SIZED:
                        yield attribute, at, size
                        at += size
                if at != end:
                    raise ValueError("an attribute runs past its section")

    def _function_value(self, wanted: int) -> int:
        pairs = (self._words(at, 2) for attribute, at, _ in self._attributes if attribute == wanted)
        return max((value for symbol, value in pairs if symbol in self._inside), default=0)

    def _read_jump_tables(self) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """Each indirect branch's record: its file position, the branch's offset and its targets."""
        for attribute, at, size in self._attributes:
            end = at + size
            while attribute == _JUMP_TABLES and at < end:
                branch, _, count = self._words(at, 3)
                yield at, branch, self._words(at + 12, count)
                at += 12 + 4 * count

    def listed_offsets(self) -> list[int]:
        """The code offsets that .nv.info mentions, in file order."""
        return [struct.unpack_from("<I", self.data, at)[0] for at in self._offset_places()]

    def _offset_places(self) -> Iterator[int]:
        for attribute, at, size in self._attributes:
            if attribute in _CODE_OFFSETS:
                record, inside = _CODE_OFFSETS[attribute]
                yield from range(at + inside, at + size - 3, record)
            elif attribute not in _NO_OFFSETS:
                raise BadInput(
                    f"{self.name} has the unknown attribute {attribute:#x}, which may hold code "
                    "offsets, so its code cannot be moved safely"
                )

    def with_code(
        self, code: bytes, moved: Mapping[int, int], landing: Mapping[int, int] | None = None
    ) -> Self:
        """A copy with other code. `moved` maps each old instruction's offset to its new one, and
        `landing` to where a branch to it now goes, if that differs.

        Debug sections are left stale: take source lines from the original.
        """
        growth, landing = len(code) - len(self.code), landing or moved
        assert growth >= 0 and growth % GROWTH_STEP == 0
        self.require_movable()
        data = bytearray(self.data)
        for at, offset in zip(self._offset_places(), self.listed_offsets(), strict=True):
            struct.pack_into("<I", data, at, moved[offset])
        places = self._table_places()
        for (at, branch, targets), place in zip(self._jump_tables, places, strict=True):
            table = _packed([landing[target] for target in targets])
            entries = self._constants_place + place
            struct.pack_into("<I", data, at, moved[branch])
            data[at + 12 : at + 12 + len(table)] = data[entries : entries + len(table)] = table
        edges = {**landing, 0: 0, len(self.code): len(code)}
        for index, symbol in self._inside.items():
            first, last = edges[symbol["st_value"]], edges[symbol["st_value"] + symbol["st_size"]]
            struct.pack_into("<QQ", data, self._symbol_place(index) + 8, first, last - first)
        start = self._text["sh_offset"]
        end = start + len(self.code)
        self._make_room(data, start, end, growth)
        data[start:end] = code
        return type(self)(bytes(data), self.name, self.kernel)

    def with_registers(self, count: int) -> Self:
        """A copy whose threads are each given that many registers at launch."""
        data = bytearray(self.data)
        for attribute, at, _ in self._attributes:
            if attribute == _REGISTER_COUNT and self._words(at, 1)[0] == self.symbol_index:
                struct.pack_into("<I", data, at + 4, count)
        if self._text["sh_info"] >> 24:  # older compilers also keep the count in this byte
            index = self._sections.index(self._text)
            data[self._elf["e_shoff"] + index * self._elf["e_shentsize"] + 47] = count
        return type(self)(bytes(data), self.name, self.kernel)

    def _table_places(self) -> list[int]:
        """Where each jump table is in the constants. They lie end to end, in any order."""
        tables = [_packed(targets) for *_, targets in self._jump_tables]
        places: dict[int, int] = {}
        at = 0
        while len(places) < len(tables):
            left = (index for index in range(len(tables)) if index not in places)
            fitting = [index for index in left if self.constants.startswith(tables[index], at)]
            if not fitting:
                raise BadInput(f"{self.name} has jump tables that are not where they are expected")
            index = max(fitting, key=lambda each: len(tables[each]))
            places[index], at = at, at + len(tables[index])
        return [places[index] for index in range(len(tables))]

    def require_movable(self) -> None:
        """Raise `BadInput` unless every code offset in the container can be found and changed."""
        tables = [target for *_, targets in self._jump_tables for target in targets]
        self._table_places()
        starts = range(0, len(self.code), INSTRUCTION)
        spans = [(s["st_value"], s["st_value"] + s["st_size"]) for s in self._inside.values()]
        edges = [edge for span in spans for edge in span if edge != len(self.code)]
        for offset in (*self.listed_offsets(), *self.jump_targets, *tables, *edges):
            if offset not in starts:
                raise BadInput(f"{self.name} lists {offset:#x}, which is not an instruction")
        for section in self._sections:
            if section["sh_type"] not in ("SHT_REL", "SHT_RELA") or "debug" in section.name:
                continue
            if section["sh_size"] and section.name.endswith(self._text.name):
                raise BadInput(f"{self.name} has relocations in its code, which cannot be moved")
            for each in section.iter_relocations():
                if each["r_info_sym"] in self._inside and each.entry.get("r_addend"):
                    raise BadInput(f"{self.name} keeps addresses of its code in {section.name}")

    def without_capsule(self) -> Self | None:
        """A copy that lacks Blackwell's second form of the code, from which a driver could rebuild
        the instructions. None if there is none, or if its sections are not the file's last."""
        spare = [s.name.startswith((".nv.capmerc.", ".nv.merc.")) for s in self._sections]
        kept = spare.count(False)
        if not any(spare) or any(spare[:kept]):
            return None
        data = bytearray(self.data)
        struct.pack_into("<H", data, 0x3C, kept)  # e_shnum
        return type(self)(bytes(data), self.name, self.kernel)

    def _make_room(self, data: bytearray, start: int, end: int, growth: int) -> None:
        """Push back all that lies past the code, and stretch all that holds it."""
        elf = self._elf

        def rewrite(at: int, layout: Any, header: Any, offset: str, sizes: Sequence[str]) -> None:
            header = header.copy()
            for name in (*sizes, offset) if header[offset] >= end else sizes:
                header[name] += growth
            packed = layout.build(header)
            data[at : at + len(packed)] = packed

        for index, section in enumerate(self._sections):
            at = elf["e_shoff"] + index * elf["e_shentsize"]
            sizes = ["sh_size"] if section is self._text else []
            rewrite(at, elf.structs.Elf_Shdr, section.header, "sh_offset", sizes)
        for index, segment in enumerate(self._segments):
            at = elf["e_phoff"] + index * elf["e_phentsize"]
            holds_code = 0 <= start - segment["p_offset"] < segment["p_filesz"]
            sizes = ["p_filesz", "p_memsz"] if holds_code else []
            rewrite(at, elf.structs.Elf_Phdr, segment.header, "p_offset", sizes)
        for at, name in ((0x20, "e_phoff"), (0x28, "e_shoff")):
            struct.pack_into("<Q", data, at, elf[name] + growth * (elf[name] >= end))


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)
