"""Reads compiled functions, independently of their line numbers, comments and docstrings."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

# These depend on the layout of the source, or on whether it was compiled with its imports.
_IGNORED_OPERATIONS = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL"}


def normalize_bytecode(code: CodeType) -> list[Any]:
    """Returns the variable names and instructions of `code`, with a reproducible `repr`."""
    instructions: list[dis.Instruction] = []
    index_by_offset = {}
    for instruction in dis.get_instructions(code):
        index_by_offset[instruction.offset] = len(instructions)
        if instruction.opname not in _IGNORED_OPERATIONS:
            instructions.append(instruction)

    def normalize_argument(instruction: dis.Instruction) -> Any:
        if instruction.jump_target is not None:
            return index_by_offset[instruction.jump_target]
        if isinstance(instruction.argval, CodeType):
            return normalize_bytecode(instruction.argval)
        if isinstance(instruction.argval, frozenset):
            return sorted(map(repr, instruction.argval))
        return repr(instruction.argval)

    operations = zip((item.opname for item in instructions), map(normalize_argument, instructions))
    return [code.co_varnames, *operations]


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of the functions and classes that it defines at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def find_global_names(code: CodeType) -> set[str]:
    """Returns the names of the global variables that `code` or a function inside it reads."""
    return {
        instruction.argval
        for nested_code in iterate_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
