"""Reads the pickles that CIFAR comes in without unpickling them.

The opcodes are only parsed. A call stays a description, so nothing is imported or run, and arrays are built
here from bytes that are really there. A restricted `pickle.Unpickler` would not do: it allocates whatever
a length or a memo index claims.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_OPCODES = 1_500_000  # CIFAR-100's largest file has about 250,000
MAX_KEY_LENGTH = 256

_CALLS = {"_codecs.encode", "numpy.dtype", "numpy.ndarray"} | {
    f"numpy.{core}.{name}"
    for core in ("core", "_core")
    for name in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
}
_INTEGER_TYPES = {sign + width for sign in "iu" for width in "1248"}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


@dataclass
class _Call:
    function: Any
    arguments: Any
    state: Any = None


def read_fields(content: bytes) -> dict[str, Any]:
    """The pickled dictionary, with text keys. Pass its values to `integers`."""
    try:
        fields = _parse(content)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("it is not a well-formed pickle") from error
    if not isinstance(fields, dict):
        raise ValueError("it holds no dictionary")
    return fields


def integers(field: Any) -> np.ndarray:
    """A pickled array or list of integers."""
    try:
        if isinstance(field, list):
            return np.array([_integer(item) for item in field], np.int64)
        match field:
            case _Call("_reconstruct", _, [1, list(shape), dtype, bool(fortran), data]):
                order: Any = "F" if fortran else "C"
            case _Call("_frombuffer", [data, dtype, list(shape), "C" | "F" as order]):
                pass
            case _:
                raise TypeError
        return np.frombuffer(_bytes(data), _dtype(dtype)).reshape(shape, order=order)
    except (TypeError, OverflowError) as error:
        raise ValueError("it holds something other than integers where pixels or labels belong") from error


def _integer(item: Any) -> int:
    match item:
        case int():
            return item
        case _Call("scalar", [dtype, data]):
            return np.frombuffer(_bytes(data), _dtype(dtype)).item()
    raise TypeError


def _dtype(description: Any) -> np.dtype:
    match description:
        case _Call("dtype", [str(code), *_], [_, "|" | "<" | ">" as order, *_]) if code in _INTEGER_TYPES:
            return np.dtype(order + code)
    raise TypeError


def _bytes(value: Any) -> bytes | bytearray:
    match value:
        case bytes() | bytearray():
            return value
        case str(text) | _Call("encode", [str(text), "latin1"]):  # from Python 2, or written for it
            return text.encode("latin-1")
    raise TypeError


def _function(module: Any, name: Any) -> str:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError
    if f"{module}.{name}" not in _CALLS:
        raise ValueError(f"it asks to run {f'{module}.{name}'[:60]!a}, which plain data never does")
    return name


def _set_items(target: dict[str, Any], items: list[Any]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        name = key if isinstance(key, str) else _bytes(key).decode("latin-1")
        if len(name) > MAX_KEY_LENGTH:
            raise TypeError
        target.update({name: value})


def _parse(content: bytes) -> Any:
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if count > MAX_OPCODES:
            raise ValueError(f"it has over {MAX_OPCODES:,} parts, far more than a CIFAR file")
        if opcode.name in _LITERALS:
            stack.append(argument)
            continue
        match opcode.name:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                below_marks.append(stack)
                stack = []
            case "LIST" | "TUPLE":  # the difference matters to nothing that is read
                items, stack = stack, below_marks.pop()
                stack.append(items)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                length = int(opcode.name[-1])
                stack[-length:] = [stack[-length:]]
            case "EMPTY_LIST" | "EMPTY_TUPLE":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "APPEND":
                stack[-2].append(stack.pop())
            case "APPENDS":
                items, stack = stack, below_marks.pop()
                list.extend(stack[-1], items)
            case "SETITEM":
                _set_items(stack[-3], stack[-2:])
                del stack[-2:]
            case "SETITEMS":
                items, stack = stack, below_marks.pop()
                _set_items(stack[-1], items)
            case "DICT":
                items, stack = stack, below_marks.pop()
                stack.append({})
                _set_items(stack[-1], items)
            case "GLOBAL":
                stack.append(_function(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                stack[-2:] = [_function(*stack[-2:])]
            case "REDUCE":
                stack[-2:] = [_Call(*stack[-2:])]
            case "BUILD":
                stack[-1].state = stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the pickle instruction {opcode.name}, which CIFAR files do not")
    return stack[-1]
