"""Renames that outlast ingests: a folder or a CSV file may go on giving the old name."""

from collections.abc import Callable

from index.tables.draft import Draft
from index.tables.keys import key_of
from index.tables.view import View
from schemas.summaries import Rule, Rules


def renamer(view: View) -> Callable[[str | None], str | None]:
    """From the name that a source gives to the identity that it stands for now."""
    aliases = _aliases(view)
    return (lambda name: name and aliases.get(key_of(name), name)) if aliases else (lambda name: name)


def redirect(draft: Draft, old: str, new: str | None) -> None:
    """Make every name that leads to `old` lead to `new`, or with None to itself."""
    aliases = _aliases(draft.view)
    keys = [key for key, identity in {key_of(old): old, **aliases}.items() if identity == old]
    for key, rows in draft.notes("aliases", keys).items():
        label = rows[0]["label"] if rows else old
        rows[:] = [{"identity": new, "label": label}] if new and key != key_of(new) else []


def rules_of(view: View) -> Rules:
    rules = [Rule(**row) for rows in view.scan("aliases", ["label", "identity"]) for row in rows.to_pylist()]
    return Rules(rules=sorted(rules, key=lambda rule: (rule.identity, rule.label or "")))


def _aliases(view: View) -> dict[int, str]:
    return {row["key"]: row["identity"] for rows in view.scan("aliases", ["identity"]) for row in rows.to_pylist()}
