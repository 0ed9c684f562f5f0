"""Finds a table's header, and in it the column for each role.

The roles are, in this order: the image, each label, the split, the group, and each column that
`data.where` tests.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.conditions import read_conditions
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import ABSENT, NO_COLUMN, NO_LABELS, Header, Table
from hidc_tce_jax.data.names import fold, tidy, title_key
from hidc_tce_jax.data.readers.shops import IMAGE_TITLES, Shop, find_shop, short_title
from hidc_tce_jax.settings import DataSettings

Roles = dict[str, str]  # Each role, with the title that the user gave for it or empty text.

# A role's own name is looked for first, and then these.
USUAL_TITLES = {
    "image": "img photo picture file filename filepath path imagefile imagefilename imagename "
    "imagepath imgpath",
    "attribute": "attr attributes attributename state adjective adj",
    "object": "obj objects objectname noun",
    "split": "set subset partition",
    "group": "",
}
LABEL, TESTED = "label ", "tested "  # The roles from data.columns and data.where start with these.
_OPTIONAL_ROLES = ("split", "group")
_ROWS_BEFORE_HEADER = 100


class NoColumnError(InputError):
    """The table lacks a needed column, so it may be about something else."""


def column_roles(settings: DataSettings) -> Roles:
    labels = {LABEL + title: title for title in split_names(settings.columns)}
    pair = {"attribute": settings.attribute_column, "object": settings.object_column}
    tested = [condition.column for condition in read_conditions(settings.where)]
    return {
        "image": settings.image_column,
        **({} if settings.columns == NO_LABELS else labels or pair),
        "split": settings.split_column,
        "group": settings.group_column,
        **{TESTED + title: title for title in tested},
    }


class Candidate(NamedTuple):
    """A row that may be the header."""

    number: int
    titles: list[str]
    matches: dict[str, list[int]]  # For each role, the columns that could have it.
    shop: Shop | None = None
    # The roles that need no column, since they may be a shop's options.
    options: Sequence[str] = ()

    @property
    def missing_count(self) -> int:
        optional = (*_OPTIONAL_ROLES, *self.options)
        return sum(not self.matches[role] for role in self.matches if role not in optional)

    @property
    def is_spaced(self) -> bool:
        """Says whether it is one cell of several words, as in a table that spaces delimit."""
        return len(self.titles) == 1 and len(self.titles[0].split()) > 1

    def merit(self) -> tuple[int, int, bool]:
        title_count = sum(bool(title.strip()) for title in self.titles)
        return -self.missing_count, title_count, self.is_spaced


def match_titles(number: int, titles: list[str], roles: Roles) -> Candidate:
    """Returns a row with the columns that each role would have, if the row were the header."""

    def columns_with(wanted: list[str], spellings: list[str]) -> list[int]:
        return [column for column, title in enumerate(spellings) if title and title in wanted]

    folded, keys = list(map(fold, titles)), list(map(title_key, titles))
    matches: dict[str, list[int]] = {role: [] for role in roles}
    free_keys = list(keys)  # A column that was named for one role gets no other by its title.
    for role, title in roles.items():
        if _is_named(role, title):
            columns = columns_with([fold(title)], folded) or columns_with([title_key(title)], keys)
            short_keys = [] if columns else [title_key(short_title(text)) for text in titles]
            matches[role] = columns = columns or columns_with([title_key(title)], short_keys)
            if not role.startswith(TESTED):
                free_keys = ["" if n in columns else key for n, key in enumerate(free_keys)]
    for role in (role for role, title in roles.items() if not title):
        usual = USUAL_TITLES[role].split()
        matches[role] = columns_with([role], free_keys) or columns_with(usual, free_keys)
    if not roles["image"]:
        matches["image"] = matches["image"] or columns_with(IMAGE_TITLES, free_keys)
    shop = find_shop(keys, keys[matches["image"][0]]) if matches["image"] else None
    options = [role for role in roles if shop and roles[role] and role not in _OPTIONAL_ROLES]
    return Candidate(number, titles, matches, shop, options)


def _is_named(role: str, title: str) -> bool:
    return bool(title) and not (role in _OPTIONAL_ROLES and title == NO_COLUMN)


def choose_table(tables: Sequence[Table], settings: DataSettings) -> Table:
    """Returns the one of a file's sheets, keys or delimiters that gives the needed columns."""
    path, roles = tables[0].path, column_roles(settings)
    candidates, errors = [], []
    for table in tables:
        try:
            candidates.append((table, _best_candidate(table, roles)))
        except InputError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    names = [table.name for table, row in candidates if table.name and not row.missing_count]
    if len(names) > 1:
        raise InputError(f"{path} has labels in {name_some(names)}. Choose one with data.sheet.")
    table, best = max(candidates, key=lambda candidate: candidate[1].merit())
    if table.delimiter and best.missing_count and best.is_spaced:
        raise NoColumnError(
            f"{path} has no commas, semicolons, tabs or bars between its cells, and spaces do not "
            "part them. Save it as CSV, with a title for each column, the images' too."
        )
    table.header = checked_header(path, best, roles)
    return table


def _best_candidate(table: Table, roles: Roles) -> Candidate:
    """Returns the first row with all the needed columns, or else the one most like a header."""
    candidates = []
    try:
        for number, cells in itertools.islice(table.read(), _ROWS_BEFORE_HEADER):
            candidates.append(match_titles(number, cells, roles))
            if not candidates[-1].missing_count:
                break
    except InputError:  # With the wrong delimiter, a sound file may not parse to its end.
        if not candidates:
            raise
    return max(candidates, key=Candidate.merit, default=match_titles(0, [], roles))


def checked_header(path: epath.Path, candidate: Candidate, roles: Roles) -> Header:
    """Returns the row as a header, if it has exactly one column for each role that needs one."""
    titles, matches = [shown(title.strip(), 40) for title in candidate.titles], candidate.matches
    if not any(titles):
        raise InputError(f"{path} is empty.")
    needed = [role for role in roles if role not in _OPTIONAL_ROLES or _is_named(role, roles[role])]
    if absent := [role for role in needed if not matches[role] and role not in candidate.options]:
        lacking = " or ".join(repr(roles[role]) if roles[role] else role for role in absent)
        keys = " and ".join(f"data.{role}_column" for role in absent if not roles[role])
        if keys and set(PAIR_COLUMNS) <= set(absent):
            keys += " (or any number of label columns with data.columns)"
        raise NoColumnError(
            f"{path} has no column {lacking}; it has: {name_some(filter(None, titles), 30)}."
            + (f"\nName the right one with {keys}, or add a header row." if keys else "")
        )
    for role in roles:
        if len(matches[role]) > 1:
            choice = "" if roles[role] else f", or choose with data.{role}_column"
            raise InputError(
                f"{path} has several columns that could be the {role}: "
                f"{name_some(titles[column] for column in matches[role])}. Rename one{choice}."
            )
    columns = {role: matches[role][0] for role in roles if matches[role]}
    label_roles = [role for role in roles if role in PAIR_COLUMNS or role.startswith(LABEL)]
    labels = [columns[role] for role in label_roles if role in columns]
    if len(set(labels)) < len(labels):
        twice = "both the attribute and the object" if "object" in roles else "two label columns"
        raise InputError(f"{path}: {titles[max(labels, key=labels.count)]} cannot be {twice}.")

    def name(role: str) -> str:
        title = candidate.titles[columns[role]] if role in columns else roles[role]
        is_short = title_key(short_title(title)) == title_key(roles[role])
        return tidy(short_title(title) if is_short else title)

    labels, names = [columns.get(role, ABSENT) for role in label_roles], map(name, label_roles)
    return Header(candidate.number, candidate.titles, columns, labels, tuple(names), candidate.shop)
