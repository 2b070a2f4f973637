"""Normalizes the user's files without the definitions that a run cannot reach.

An edit to such a definition then does not count as a change to the run's code. Reachability is by
name, and is conservative: a definition is used if any used code in any of the files has its name as
a variable, an attribute, an import or a word of a string. This module does not import JAX.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from vidsift.runs.source_digests import normalize_ast

# These are called by vidsift or by Python, so the user's code need not refer to them.
ENTRY_POINTS = {"get_config", "get_sweep", "__getattr__"}
# Code that uses one of these can reach a definition without naming it, so all then count as used.
DYNAMIC_LOOKUPS = {
    *("getattr", "attrgetter", "methodcaller", "getmembers", "resolve_name", "import_module"),
    *("globals", "locals", "vars", "eval", "exec", "__dict__", "__globals__"),
    *("__subclasses__", "__init_subclass__", "metaclass"),
}
_NAME_FIELDS = ("id", "attr", "name", "arg", "value")  # The AST fields that hold identifiers.


def normalize_reachable_code(
    sources: Mapping[str, bytes], root_names: Collection[str], user_modules: Collection[str]
) -> dict[str, Any]:
    """Returns `normalize_ast` of each file, less unused definitions and the imports they need.

    Args:
        sources: The content of each of the user's files, by file name.
        root_names: Every identifier in the run's config values.
        user_modules: The top-level names under which the user's files are imported.
    """
    bodies = {name: list(_split_imports(ast.parse(text).body)) for name, text in sources.items()}
    statements = [statement for body in bodies.values() for statement in body]
    library_imports = {
        statement for statement in statements if _is_library_import(statement, user_modules)
    }
    is_library_by_name = {
        name: statement in library_imports
        for statement in statements
        for name in _get_bound_names(statement)
    }
    user_names = {name for name, is_library in is_library_by_name.items() if not is_library}
    unused_statements = {
        statement
        for statement in statements
        if _is_pure_definition(statement, user_names, is_library_by_name.keys())
    }

    used_names = {*root_names, *ENTRY_POINTS}
    used_names |= _find_names(set(statements) - unused_statements - library_imports)
    while reached_statements := _select_definitions(unused_statements, used_names):
        unused_statements -= reached_statements
        used_names |= _find_names(reached_statements)
    if used_names & DYNAMIC_LOOKUPS:
        unused_statements.clear()
    # An import that nothing refers to is there for its side effects, so it stays.
    unused_names = _find_names(unused_statements) - used_names
    unused_statements |= {
        statement for statement in library_imports if _get_bound_names(statement) <= unused_names
    }
    return {
        name: normalize_ast([statement for statement in body if statement not in unused_statements])
        for name, body in bodies.items()
    }


def _select_definitions(statements: set[ast.stmt], names: set[str]) -> set[ast.stmt]:
    """Returns those of `statements` that bind one of `names`."""
    return {statement for statement in statements if names & _get_bound_names(statement)}


def _split_imports(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements of `body`, with one import statement for each imported name."""
    for statement in body:
        match statement:
            case ast.Import():
                yield from (ast.Import([alias]) for alias in statement.names)
            case ast.ImportFrom(module=module, level=level):
                yield from (ast.ImportFrom(module, [alias], level) for alias in statement.names)
            case _:
                yield statement


def _is_library_import(statement: ast.stmt, user_modules: Collection[str]) -> bool:
    """Returns whether `statement` is an absolute import from outside `user_modules`."""
    match statement:
        case ast.Import(names=[ast.alias(name=module)]) | ast.ImportFrom(str(module), level=0):
            return module.partition(".")[0] not in user_modules
    return False


def _get_bound_names(statement: ast.stmt) -> set[str]:
    """Returns the names that a definition, a plain assignment or a single import binds."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return {alias.asname or alias.name.partition(".")[0]}
    return set()


def _is_pure_definition(
    statement: ast.stmt, user_names: set[str], global_names: Collection[str]
) -> bool:
    """Returns whether `statement` can affect a run only through the name that it binds."""
    match statement:
        case ast.Assign() | ast.AnnAssign():
            has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
            return bool(_get_bound_names(statement)) and not has_call
        case ast.FunctionDef() | ast.ClassDef():
            # Any other decorator may register the definition.
            decorators = map(ast.unparse, statement.decorator_list)
            return (
                all("dataclass" in decorator for decorator in decorators)
                and not _has_import_time_effect(statement, user_names)
                and not _writes_global_state(statement, global_names)
            )
    return False


def _has_import_time_effect(statement: ast.stmt, user_names: set[str]) -> bool:
    """Returns whether defining `statement` runs user code. True if it is not a definition."""
    match statement:
        case ast.ClassDef():
            members = [
                member
                for member in statement.body
                if not isinstance(member, ast.Pass) and normalize_ast([member])
            ]
            if any(_has_import_time_effect(member, user_names) for member in members):
                return True
            evaluated_nodes: list[ast.AST] = [*statement.bases, *statement.keywords]
        case ast.FunctionDef():
            evaluated_nodes = [statement.args]
        case ast.Assign() | ast.AnnAssign() if _get_bound_names(statement):
            evaluated_nodes = [statement]
        case _:
            return True
    calls = [
        node for root in evaluated_nodes for node in ast.walk(root) if isinstance(node, ast.Call)
    ]
    callees = [*(call.func for call in calls), *getattr(statement, "decorator_list", ())]
    return bool(_find_names(callees) & user_names)


def _writes_global_state(statement: ast.stmt, global_names: Collection[str]) -> bool:
    """Returns whether `statement` assigns to a global or into one, as a setup function does.

    Code that the run does not record, such as a notebook, may call such a function.
    """
    for node in ast.walk(statement):
        match node:
            case ast.Global():
                return True
            case ast.Attribute(value, ctx=ast.Store()) | ast.Subscript(value, ctx=ast.Store()):
                if re.split(r"\W", ast.unparse(value))[0] in global_names:
                    return True
    return False


def _find_names(nodes: Collection[ast.AST]) -> set[str]:
    """Returns every identifier in `nodes`, including the words of strings but not of docstrings."""
    names: set[str] = set()
    pending_nodes = [normalize_ast(list(nodes))]
    while pending_nodes:
        match pending_nodes.pop():
            case (str(field), str(text)) if field in _NAME_FIELDS:
                names.update(re.findall(r"\w+", text))
            case [*children]:
                pending_nodes += children
    return names
