"""Read a pickle's structure without running it.

The opcodes build plain values as usual. Whatever would import or call something builds an inert
record of that request instead.
"""

import io
import pickletools
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from ckptfs.formats.base import MAX_INDEX, Source, Torn, Unreadable, contained

MAX_OPCODES = 4_000_000
MAX_OBJECTS = 1_000_000
"""The most containers and records. A tensor takes 7 of these and 32 opcodes."""
MAX_CACHED = 256 << 10
_MAX_STACK = 1_000_000
_CHECK_EVERY = 4096
_UNSET = object()


class Global(NamedTuple):
    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that the pickle asks for: `function(*args)`, and what it then puts into it."""

    function: object
    args: object
    state: object = None
    items: dict[object, object] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.name if isinstance(self.function, Global) else ""


@dataclass(eq=False, repr=False, slots=True)
class Persistent:
    """A reference to something that is stored outside the pickle."""

    key: object


class Pickle(NamedTuple):
    value: object
    persistent: list[Persistent]
    end: int


def fields(value: object) -> dict[object, object]:
    """Return the entries of a mapping or the attributes of an object, and nothing for other values."""
    if isinstance(value, Call):
        value = value.items or value.state
    return value if isinstance(value, dict) else {}


@contained()
def walk(source: Source, offset: int = 0, length: int | None = None) -> Pickle:
    """Read the pickle at `offset`. Give `length` where it is known. Do not change the result."""
    if length is None:
        found = _walk(_Window(source, offset))
    else:
        data = source.take(offset, length)
        found = _walk_cached(data) if length <= MAX_CACHED else _walk(io.BytesIO(data))
    return found._replace(end=offset + found.end)


@lru_cache(maxsize=4)
def _walk_cached(data: bytes) -> Pickle:
    """Parse a pickle and cache it. A file is read once to validate its checkpoint, and again to chunk it."""
    return _walk(io.BytesIO(data))


def _walk(stream: Any) -> Pickle:
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_OPCODES:
                raise Unreadable("its pickle is too long")
            machine.step(opcode.name, argument)
            if not count % _CHECK_EVERY:
                machine.check_size(count)
        return Pickle(machine.stack.pop(), machine.persistent, stream.tell())
    except UnicodeError as error:
        raise Unreadable("its pickle has text in an unknown encoding") from error
    except (ValueError, LookupError, TypeError, OverflowError, DeprecationWarning) as error:
        raise Torn("has a pickle that is cut short or garbled") from error


class _Window:
    """A stream over a pickle whose end is not known, which reads little past that end."""

    def __init__(self, source: Source, start: int) -> None:
        self._source, self._start, self._size = source, start, source.size - start
        self._data = bytearray()
        self._position = 0

    def _fill(self, wanted: int) -> None:
        if MAX_INDEX < wanted <= self._size:
            raise Unreadable("its pickle is too large")
        have = len(self._data)
        goal = min(max(wanted, 2 * have, 4096), self._size, MAX_INDEX)
        self._data += self._source.take(self._start + have, goal - have)

    def read(self, length: int) -> bytes:
        end = self._position + length
        if end > self._size:
            return b""
        if end > len(self._data):
            self._fill(end)
        data, self._position = bytes(self._data[self._position : end]), end
        return data

    def readline(self) -> bytes:
        while (end := self._data.find(b"\n", self._position)) < 0 and len(self._data) < self._size:
            self._fill(len(self._data) + 1)
        return self.read(end + 1 - self._position) if end >= 0 else b""

    def tell(self) -> int:
        return self._position


_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and not opcode.stack_before and len(opcode.stack_after) == 1
} - {"GET", "BINGET", "LONG_BINGET", "GLOBAL", "PERSID", "LONG4"}
_ALLOCATING = {
    *("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "LIST", "DICT", "FROZENSET", "GLOBAL", "STACK_GLOBAL"),
    *("EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "INST", "OBJ"),
    *("BINPERSID", "PERSID"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": (), "NEXT_BUFFER": None}
_CONSTANTS |= {"LONG4": None}  # No size or step has over 255 bytes, and sums of such numbers would be slow.
_IGNORED = {"PROTO", "FRAME", "STOP", "READONLY_BUFFER"}


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent: list[Persistent] = []
        self._marks: list[int] = []
        self._memo: list[object] = []
        self._objects = 0

    def check_size(self, opcodes: int) -> None:
        """Refuse a pickle that makes too many objects.

        A pickler memoises each object that it writes, so a real pickle takes two opcodes for each.
        """
        if self._objects > min(MAX_OBJECTS, 20_000 + opcodes * 2 // 3):
            raise Unreadable("its pickle has too many objects")
        if len(self.stack) + len(self._marks) > _MAX_STACK:
            raise Unreadable("its pickle is nested too deeply")

    def _key(self, key: object) -> object:
        """Stand in for keys that could be made slow or impossible to hash, such as deeply nested tuples."""
        if isinstance(key, str | Call) or (isinstance(key, int) and abs(key) < 1 << 60):
            return key
        self._objects += 2
        return Call(None, (key,))

    def _put(self, index: int) -> None:
        if not 0 <= index <= MAX_OPCODES:
            raise Unreadable("its pickle has too many objects")
        self._memo += [_UNSET] * (index + 1 - len(self._memo))
        self._memo[index] = self.stack[-1]

    def _pop(self, count: int | None = None) -> list[Any]:
        """Take the top `count` values, or all above the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def _set(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, Call) else target
        if not isinstance(items, dict):
            raise TypeError
        items.update(zip(map(self._key, flat[::2]), flat[1::2], strict=True))

    def _extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            self._objects += len(values) // 2  # Each takes a key and a place in a table.
            target.items.update(enumerate(values, len(target.items)))
        else:
            list.extend(target, values)

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _LITERALS:
            stack.append(argument)
            return
        self._objects += name in _ALLOCATING
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._put(argument)
            case "MEMOIZE":
                self._memo.append(stack[-1])
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
                if argument < 0 or stack[-1] is _UNSET:
                    raise KeyError(argument)
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(name[-1]))))
            case "REDUCE" | "NEWOBJ":
                stack.append(Call(*self._pop(2)))
            case "BINPERSID" | "PERSID":
                stack.append(Persistent(stack.pop() if argument is None else argument))
                self.persistent.append(stack[-1])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "SETITEM" | "SETITEMS":
                self._set(self._pop(2 if name == "SETITEM" else None))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._extend(self._pop(1 if name == "APPEND" else None))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "GLOBAL":
                stack.append(Global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                parts = self._pop(2)
                if not all(isinstance(part, str) for part in parts):
                    raise TypeError
                stack.append(Global(*parts))
            case _:
                self._rare_step(name, argument)

    def _rare_step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("LIST", "FROZENSET"):
            stack.append(self._pop())
        elif name == "DICT":
            flat = self._pop()
            stack.append({})
            self._set(flat)
        elif name == "NEWOBJ_EX":
            function, *args = self._pop(3)
            stack.append(Call(function, tuple(args)))
        elif name in ("INST", "OBJ"):
            stack.append(Call(argument, tuple(self._pop())))
        elif name == "DUP":
            stack.append(stack[-1])
        elif name in ("POP", "POP_MARK"):
            self._pop(None if name == "POP_MARK" or self._marks[-1:] == [len(stack)] else 1)
        elif name not in _IGNORED:
            raise Unreadable(f"its pickle uses the opcode {name}")
