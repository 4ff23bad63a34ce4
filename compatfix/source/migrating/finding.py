"""Every place where some code does something else on the new stack than on the old one. Doctor and `migrate` list
these.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping

from compatfix.core.versions import Span, Stack
from compatfix.legacy import meanings
from compatfix.source import blockers
from compatfix.source.code import Code
from compatfix.source.migrating import removals, results
from compatfix.source.migrating.changes import Change
from compatfix.source.migrating.context import File
from compatfix.source.names import dotted


def find(code: Code, old: Mapping[str, str | None], new: Stack) -> list[Change]:
    """In the order of the files and their lines. What the old stack lacked too is not the upgrade's doing."""
    findings, changes = blockers.find(code, new), []
    files = {path: File(findings.names[path], pieces, old, findings.stack) for path, pieces in code.by_file.items()}
    for blocker in findings.blockers:
        row, was = blocker.row, old.get(blocker.row.package)
        if not was or (Span(fixed=row.since).covers(was) if row.since else was != findings.stack[row.package]):
            node, (text, edit) = removals.proposal(blocker, files[blocker.file])
            changes.append(Change(blocker.file, blocker.cell, blocker.line, text, node, edit))
    for path, file in files.items():
        guarded = {
            part
            for node in file.nodes
            for branch in blockers.guarded_parts(node, file.names)
            for part in ast.walk(branch)
        }
        for call in (call for call in file.calls if call not in guarded):
            for text, edit in (proposal for rule in (*results.RULES, removals.adamw) for proposal in rule(call, file)):
                changes.append(Change(path, file.cells[call], call.lineno, text, call, edit))
        for node in file.nodes if file.crosses(meanings.ROPE_MOVED) else ():
            if (
                isinstance(node, ast.Attribute)
                and node.attr == "rope_theta"
                and "transformers" in file.names.packages
                and dotted(node.value) != "self"
            ):
                text = 'a config\'s rope_theta is now rope_parameters["rope_theta"]. apply() restores it.'
                changes.append(Change(path, file.cells[node], node.lineno, text, node))
    order = {path: place for place, path in enumerate(files)}
    return sorted(changes, key=lambda change: (order[change.file], change.cell or 0, change.line))
