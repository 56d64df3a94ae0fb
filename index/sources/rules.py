"""Renames that outlast ingests: a folder or a CSV file may go on giving the old name."""

from collections.abc import Callable

from index.tables.draft import Draft
from index.tables.keys import key_of
from index.tables.view import View
from schemas.summaries import Rule, Rules


def renamer(view: View) -> Callable[[str | None], str | None]:
    """A function from the name that a source gives to the identity that the name stands for now."""
    aliases = _aliases(view)

    def renamed(name: str | None) -> str | None:
        if not name or not aliases:
            return name
        return aliases.get(key_of(name), name)

    return renamed


def redirect(draft: Draft, old: str, new: str | None) -> None:
    """Make every name that leads to the identity `old` lead to `new`. With None, remove those names' aliases."""
    leads_to = {key_of(old): old, **_aliases(draft.view)}  # `old` leads to itself, unless it has an alias
    keys = [key for key, identity in leads_to.items() if identity == old]
    for key, rows in draft.notes("aliases", keys).items():
        label = rows[0]["label"] if rows else old
        rows.clear()
        if new and key != key_of(new):  # a name needs no alias to itself
            rows.append({"identity": new, "label": label})


def rules_of(view: View) -> Rules:
    """The gallery's renames, sorted by identity."""
    rules = [Rule(**row) for rows in view.scan("aliases", ["label", "identity"]) for row in rows.to_pylist()]
    return Rules(rules=sorted(rules, key=lambda rule: (rule.identity, rule.label or "")))


def _aliases(view: View) -> dict[int, str]:
    """The identity for the key of each renamed name."""
    return {row["key"]: row["identity"] for rows in view.scan("aliases", ["identity"]) for row in rows.to_pylist()}
