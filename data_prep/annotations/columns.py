"""Assigns roles, such as `video` or `query`, to the columns of a file.

The assignment is made once for all rows, from the column names and the user's `--column ROLE=NAME`
options. If it is ambiguous, the file is refused with the option that resolves the ambiguity.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from etils import epath

from core_jax.errors import UserError
from core_jax.io.records import RecordFile
from core_jax.io.tables import ColumnAliases, normalize_column_name
from data_prep.annotations.column_aliases import GENERIC_ALIASES

# The column names that each role accepts. The first name takes precedence over the others.
AliasesByRole = Mapping[str, Sequence[str]]
# The `--column ROLE=NAME` options: for each role, the names to try in order. "" means no column.
ColumnOverrides = Mapping[str, Sequence[str]]

MAX_LISTED_COLUMNS = 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ColumnMap:
    """The columns of one file, by role.

    Attributes:
        path: The file.
        column_names: All of the file's columns.
        columns_by_role: The columns of each assigned role. A role has several columns only if no
            row has two of them, as in concatenated JSON Lines files.
        explicit_roles: The roles that the user set with `--column`.
    """

    path: epath.PathLike
    column_names: tuple[str, ...]
    columns_by_role: Mapping[str, tuple[str, ...]]
    explicit_roles: frozenset[str] = frozenset()

    def __contains__(self, role: str) -> bool:
        return role in self.columns_by_role

    @property
    def unused_column_names(self) -> list[str]:
        """The columns that have no role, in file order."""
        used_names = {name for names in self.columns_by_role.values() for name in names}
        return [name for name in self.column_names if name not in used_names]

    def get_column_name(self, role: str) -> str:
        """Returns the first column of `role`."""
        return self.columns_by_role[role][0]

    def drop_roles(self, roles: Collection[str]) -> ColumnMap:
        """Returns a copy in which the columns of `roles` are unused."""
        columns_by_role = {
            role: names for role, names in self.columns_by_role.items() if role not in roles
        }
        return dataclasses.replace(self, columns_by_role=columns_by_role)

    def rename_roles(self, new_roles: Mapping[str, str]) -> ColumnMap:
        """Returns a copy in which each role that is a key of `new_roles` becomes its value."""
        columns_by_role = {
            new_roles.get(role, role): names for role, names in self.columns_by_role.items()
        }
        explicit_roles = frozenset(new_roles.get(role, role) for role in self.explicit_roles)
        return ColumnMap(self.path, self.column_names, columns_by_role, explicit_roles)

    def make_error(self, problem: str, recovery_hint: str) -> UserError:
        """Returns an error with the path, `problem`, the file's columns and `recovery_hint`."""
        column_list = _format_column_names(self.column_names)
        return UserError(f"{self.path}: {problem}. Its columns: {column_list}. {recovery_hint}")

    def require_roles(self, aliases_by_role: AliasesByRole, *required_roles: str) -> None:
        """Raises `UserError` if one of `required_roles` has no column, unless the file is empty.

        The message lists the first three names that `aliases_by_role` accepts for the role.
        """
        for role in required_roles:
            if self.column_names and role not in self:
                raise self.make_error(
                    f"no column {' or '.join(aliases_by_role[role][:3])}",
                    f"Select one with --column {role}=NAME",
                )

    def log_roles(
        self,
        notes: Iterable[str],
        other_used_names: Collection[str] = (),
        unused_title: str = "Unused:",
    ) -> None:
        """Logs the column of each role on one line, and the unused columns on a second.

        Args:
            notes: Remarks to append to the first line. Empty ones are skipped.
            other_used_names: Columns that are read although they have no role.
            unused_title: The text before the unused columns.
        """
        assignments = ", ".join(
            f"{role}={'/'.join(names)}" for role, names in self.columns_by_role.items()
        )
        lines = ["; ".join([f"Reading {self.path}: {assignments}", *filter(None, notes)])]
        unused_names = [name for name in self.unused_column_names if name not in other_used_names]
        if unused_names:
            lines.append(f"  {unused_title} {_format_column_names(unused_names)}")
        logger.info("\n".join(lines))


def select_columns(
    file: RecordFile,
    aliases_by_role: AliasesByRole,
    overrides: ColumnOverrides,
    optional_roles: Collection[str] = (),
) -> ColumnMap:
    """Returns the column of each role that `file` has.

    Args:
        file: The rows, whose values show whether two candidate columns differ.
        aliases_by_role: The accepted names. Earlier roles are assigned first.
        overrides: The user's `--column` options. Those for other roles are ignored.
        optional_roles: The roles whose override may name a column that `file` lacks.

    Raises:
        UserError: If an override names no column, or two different columns match equally well.
    """
    columns_by_role: dict[str, tuple[str, ...]] = {}
    columns = ColumnMap(file.path, file.column_names, columns_by_role)  # Filled in below.
    explicit_roles = [role for role in aliases_by_role if role in overrides]
    for role in explicit_roles:
        candidates = (find_column(file.column_names, name) for name in overrides[role])
        if name := next(filter(None, candidates), None):
            columns_by_role[role] = (name,)
        elif file.column_names and all(overrides[role]) and role not in optional_roles:
            raise columns.make_error(
                f"no column {' or '.join(overrides[role])}",
                f"Correct --column {role}=NAME, or repeat it with the name that each file uses",
            )
    for role, aliases in aliases_by_role.items():
        if role not in overrides and (names := _match_columns(file, columns, role, aliases)):
            columns_by_role[role] = names
    in_role_order = {role: columns_by_role[role] for role in aliases_by_role if role in columns}
    return ColumnMap(file.path, file.column_names, in_role_order, frozenset(explicit_roles))


def find_column(column_names: Sequence[str], name: str) -> str | None:
    """Returns `name` if it is in `column_names`, or else the first that normalizes equally."""
    if not name:
        return None
    if name in column_names:
        return name
    key = normalize_column_name(name)
    return next((column for column in column_names if normalize_column_name(column) == key), None)


def get_header_columns(
    aliases_by_role: AliasesByRole, overrides: ColumnOverrides, *required_roles: str
) -> ColumnAliases:
    """Returns the columns that distinguish a table's header from the title lines above it.

    Each of `required_roles` accepts its names in `overrides`, and then those in `aliases_by_role`.
    """
    header_columns = {}
    for role in required_roles:
        selected_names = filter(None, overrides.get(role, ()))
        name, *aliases = [*selected_names, *aliases_by_role[role]]
        header_columns[name] = aliases
    return header_columns


def _match_columns(
    file: RecordFile, columns: ColumnMap, role: str, aliases: Sequence[str]
) -> tuple[str, ...]:
    """Returns the best unused column for `role`, and any others that never share a row with it."""
    ranks = _rank_columns(columns.unused_column_names, aliases)
    selected: list[str] = []
    for name in sorted(ranks, key=ranks.__getitem__):
        if not any(name in row and other in row for other in selected for _, row in file.rows):
            selected.append(name)
        elif ranks[name] == ranks[selected[0]] and _have_different_values(file, selected[0], name):
            raise columns.make_error(
                f"both {selected[0]} and {name} could be the {role}",
                f"Select one with --column {role}=NAME",
            )
    return tuple(selected)


def _rank_columns(column_names: Sequence[str], aliases: Sequence[str]) -> dict[str, int]:
    """Returns the rank of each matching column: 0 for the first alias, 1 for any other.

    Generic aliases rank after those, in their own order.
    """
    ranks_by_key = {
        normalize_column_name(alias): 2 + index if alias in GENERIC_ALIASES else min(index, 1)
        for index, alias in enumerate(aliases)
    }
    keys = {name: normalize_column_name(name) for name in column_names}
    return {name: ranks_by_key[key] for name, key in keys.items() if key in ranks_by_key}


def _have_different_values(file: RecordFile, first_name: str, second_name: str) -> bool:
    pairs = zip(file.get_values(first_name), file.get_values(second_name))
    return any(second is not None and str(first) != str(second) for first, second in pairs)


def _format_column_names(column_names: Sequence[str]) -> str:
    listed_names = [name[:40] for name in column_names[:MAX_LISTED_COLUMNS]]
    if len(column_names) > MAX_LISTED_COLUMNS:
        listed_names.append("...")
    return ", ".join(listed_names)
