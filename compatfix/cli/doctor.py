"""`compatfix doctor`: which bugs a stack has, whether they hurt a run, and whether a script runs on it."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compatfix.core.fix import CHOICE, CLASH, SEVERITIES
from compatfix.core.terminal import show
from compatfix.core.versions import Stack, caveats
from compatfix.doctor import output, pins
from compatfix.doctor.diagnosis import Diagnosis, diagnose, unsupported
from compatfix.doctor.output import Proofs
from compatfix.doctor.recommendation import is_damaged
from compatfix.errors import CompatfixError

_PINS = (".txt", ".in", ".toml", ".lock", ".yml", ".yaml", ".cfg", ".md", ".sh", "dockerfile", "pipfile")
_OF_A_RUN = (".json", ".bin", ".safetensors", ".pt", ".pth")


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "doctor",
        help="list the known bugs of an environment, or check a run, a saved model or a script",
        epilog="Exit status: 0 if apply() fixes every known bug; 1 if one remains, a probe fails patched, a release is "
        "not supported, a bug affected the run, the model would load differently, or the script needs a change; "
        "2 for bad usage or input.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="output folders or checkpoints (did a bug affect the run?), saved models (do they load the same on "
        "other releases?), or a script, notebook or source folder (will it run here?)",
    )
    parser.add_argument("--all", action="store_true", help="list every bug, and everything that could not be checked")
    parser.add_argument(
        "--verify", action="store_true", help="reproduce each bug on a tiny model, unpatched and then patched"
    )
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    parser.add_argument("--strict", action="store_true", help="exit 1 if any bug is or may be present")
    parser.add_argument(
        "--fail-on",
        metavar="SEVERITY",
        choices=list(SEVERITIES),
        type=lambda word: word.lower().replace("_", "-"),
        help=f"exit 1 if a bug of this severity or worse is or may be present: {', '.join(SEVERITIES)}",
    )
    parser.add_argument(
        "-r",
        "--requirement",
        metavar="FILE",
        action="append",
        help="take the versions from a requirements, project or lock file, a Dockerfile, a notebook, a model card, "
        "or the output of pip, conda or `transformers env`; - is standard input",
    )
    parser.add_argument(
        "--baseline",
        metavar="OLD",
        help="list the bugs that the change from these versions brings and removes, and exit 1 for a new one that "
        "stays unfixed, or an untested release. OLD is a file as for -r, or git:REVISION for the same files then",
    )
    parser.add_argument(
        "--from",
        dest="origin",
        metavar="VERSION",
        help=(
            "with code: list what `migrate` would, for code that was written for this release of transformers, "
            "or for a file of pins"
        ),
    )
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    """Answer the question that the arguments ask."""
    if options.verify and (options.requirement or options.paths):
        other = "-r" if options.requirement else "a PATH"
        raise CompatfixError(f"--verify runs the installed releases, so it cannot be combined with {other}")
    if options.origin:
        return _of_upgrade(options)
    if options.baseline:
        return _of_changes(options)
    if not options.paths:
        return _of_stack(options)
    from compatfix.doctor.folders import folder, sweep
    from compatfix.files.formats import portability
    from compatfix.source import model_folder

    if options.paths[1:]:
        return _of_several(options, _named(options.paths))
    path = options.path = options.paths[0]
    if os.path.isdir(path):
        is_saved = portability.holds_a_model(Path(path)) and (not folder.has_code(path) or model_folder.is_model(path))
        if is_saved or folder.is_run(path):
            return _of_own_code(options) | _of_folder(options)
        runs = {name: os.path.join(path, name) for name in sweep.runs_in(path)}
        return _of_several(options, runs) if runs else _of_code(options)
    if os.path.isfile(path) and path.lower().endswith(_PINS):
        raise CompatfixError(f"{path} is not Python code. To audit the versions in it: compatfix doctor -r {path}")
    if os.path.isfile(path) and path.lower().endswith(_OF_A_RUN):
        raise CompatfixError(f"{path} is not Python code. For a run, give its folder; for a list of versions, use -r")
    return _of_code(options)


def _given(options: argparse.Namespace) -> Stack:
    """The versions that -r names. They are kept, since standard input can be read only once."""
    if not hasattr(options, "given"):
        options.given = pins.read_stack(options.requirement or ())
    stack: Stack = options.given
    return stack


def _stack(options: argparse.Namespace) -> tuple[Stack, list[str]]:
    if options.requirement:
        return _given(options), []
    from compatfix.doctor.pins import environment

    return environment.read_stack()


def _exceeds(options: argparse.Namespace, severities: Iterable[str]) -> bool:
    """Whether --strict or --fail-on refuses one of these."""
    order = list(SEVERITIES)
    refused = order if options.strict else order[: order.index(options.fail_on) + 1] if options.fail_on else []
    return any(severity in refused for severity in severities)


def _of_stack(options: argparse.Namespace) -> int:
    stack, remarks = _stack(options)
    found = diagnose(stack)
    faults = [one for one in found if one.fix.kind != CHOICE]
    proofs = _verify([one for one in faults if one.affected]) if options.verify else {}
    remarks += caveats(stack)
    if options.json:
        output.as_json(stack, found, proofs, remarks)
    else:
        output.as_text(stack, found, proofs, remarks, detail=options.all or options.verify)
    # The probes measure any release; only the ranges stop at the oldest supported one.
    groundless = any(map(is_damaged, stack.values())) or bool(unsupported(stack) and not proofs)
    remains = any(fault.remains for fault in faults)
    refused = _exceeds(
        options, (one.fix.severity for one in faults if one.affected is not False and not one.is_declined)
    )
    return int(groundless or remains or refused or any(proof["patched"][0] == "broken" for proof in proofs.values()))


def _of_changes(options: argparse.Namespace) -> int:
    """The files of -r describe one stack. Those that pre-commit passes as paths are judged each by itself."""
    from compatfix.doctor import baseline
    from compatfix.source import files

    revision = options.baseline.removeprefix(baseline.GIT) if options.baseline.startswith(baseline.GIT) else None
    if options.verify or (options.paths and (options.requirement or options.json or not revision)):
        raise CompatfixError(
            "--baseline takes the new versions from -r, and cannot be combined with --verify or a PATH"
        )
    if revision is not None and not (options.requirement or options.paths):
        raise CompatfixError("--baseline git:REVISION needs the files to compare: add -r FILE")
    has_failed = False
    for paths in [[path] for path in options.paths] or [options.requirement]:
        new = baseline.stack_of([files.read(paths[0])]) if options.paths else _stack(options)[0]
        if not new:
            continue
        old = baseline.stack_of([baseline.in_git(revision, path) for path in paths]) if revision else None
        change = baseline.between(pins.read_stack([options.baseline]) if old is None else old, new)
        if options.json:
            output.as_json(new, diagnose(new), {}, change.untested, baseline.as_json(change))
        else:
            if options.paths:
                show(f"{paths[0]}:")
            baseline.as_text(change, options.all)
        is_refused = _exceeds(options, (bug.fix.severity for bug in change.brings if not bug.is_declined))
        has_failed |= bool(change.unfixed or change.untested or is_refused or any(map(is_damaged, new.values())))
    return int(has_failed)


def _of_upgrade(options: argparse.Namespace) -> int:
    from compatfix.doctor import upgrade
    from compatfix.source import code
    from compatfix.source.migrating import finding

    if not options.paths or options.baseline:
        raise CompatfixError("--from needs the PATH of some code, and cannot be combined with --baseline")
    stack, read = _stack(options)[0], [code.read(path) for path in options.paths]
    whole = code.Code({path: pieces for part in read for path, pieces in part.by_file.items()}, [])
    changes = finding.find(whole, upgrade.old_stack(options.origin), stack)
    remarks = [f"doctor skipped {reason}" for part in read for reason in part.unread]
    if options.json:
        output.as_json(stack, diagnose(stack), {}, remarks, upgrade.as_json(changes))
    else:
        output.show_versions(stack)
        upgrade.show_changes(changes, "`compatfix migrate` would rewrite")
        for remark in remarks:
            show(f"Note: {remark}.", colour="yellow", hanging=2)
    return int(bool(changes))


def _of_own_code(options: argparse.Namespace) -> int:
    """Whether the code that ships with a saved model runs on the stack."""
    from compatfix.doctor.folders import folder
    from compatfix.source import model_folder
    from compatfix.source import output as code_output

    stack = _stack(options)[0]
    findings = model_folder.examine(options.path, stack, folder.is_trainers(options.path))
    if findings is None:
        return 0
    if options.json:
        options.own_code = code_output.as_json(findings)
    else:
        show(f"The model's own code, on {output.named_version('transformers', stack.get('transformers'))}:")
        code_output.as_text(findings, code_output.remarks(findings, options.all), options.all)
        show()
        show("The saved files, apart from that code:")
    return int(findings.stops or _exceeds(options, ["crash"] if findings.blockers else []))


def _of_folder(options: argparse.Namespace) -> int:
    """Whether the saved model loads as itself elsewhere, and whether its run was hurt. The likelier question leads."""
    from compatfix.doctor import portability
    from compatfix.doctor.folders import folder

    given, path = _given(options), Path(options.path)
    was_trained = folder.is_trainers(options.path)
    if not portability.is_asked(path, was_trained, given):
        return _of_run(options)
    found = portability.answer(path, given)
    if options.json:
        options.portability = portability.as_json(found)
    else:
        portability.as_text(found, options.path, options.all)
    return int(bool(found.problems)) | (_of_run(options) if options.json or options.all or was_trained else 0)


def _of_run(options: argparse.Namespace) -> int:
    from compatfix.doctor.folders import concerns, folder, run
    from compatfix.doctor.folders import output as run_output

    parts = run.parts(folder.read(options.path), _given(options))
    last, found = parts[-1], concerns.find(parts)
    if options.json:
        answer = {**run_output.as_json(last, found), **getattr(options, "portability", {})}
        answer |= getattr(options, "own_code", {})
        output.as_json(last.stack, diagnose(last.stack), {}, run_output.remarks(last), answer)
    else:
        run_output.as_text(last, found, options.all)
    return int(
        any(one.verdict == concerns.HIT for one in found) or _exceeds(options, (one.fix.severity for one in found))
    )


def _named(paths: list[str]) -> dict[str, str]:
    """The folders that several arguments name. The parent of a sweep stands for its runs."""
    from compatfix.doctor.folders import folder, sweep

    if missing := [one for one in paths if not os.path.exists(one)]:
        raise CompatfixError(f"no such folder: {missing[0]}")
    if not any(map(os.path.isdir, paths)):
        raise CompatfixError(
            "several paths must be run folders or saved models. For several scripts, give their folder"
        )
    found = []
    for path in paths:
        inner = sweep.runs_in(path) if os.path.isdir(path) and not folder.is_run(path) else []
        found += [os.path.join(path, name) for name in inner] or [path]
    return {one: one for one in found}


def _of_several(options: argparse.Namespace, folders: dict[str, str]) -> int:
    from compatfix.doctor.folders import sweep

    given, stack = _given(options), _stack(options)[0]
    lines = [sweep.judged(path, name, given, stack) for name, path in folders.items()]
    if options.json:
        print(json.dumps(sweep.as_json(lines), indent=2))
    else:
        sweep.as_text(lines)
    severities = (one.fix.severity for line in lines for one in line.found)
    if any(line.fails for line in lines) or _exceeds(options, severities):
        return 1
    # A folder that was named and could not be read must not pass as healthy.
    return 2 * (any if options.paths[1:] else all)(line.error for line in lines)


def _of_code(options: argparse.Namespace) -> int:
    from compatfix.source import blockers, code
    from compatfix.source import output as code_output

    stack, remarks = _stack(options)
    findings, found = blockers.find(code.read(options.path), stack), diagnose(stack)
    clashes = [
        one for one in found if one.fix.kind == CLASH and one.affected and findings.imported & {*one.fix.packages}
    ]
    remarks += [*code_output.remarks(findings, options.all or options.json), *caveats(stack)]
    for one in clashes:
        remedy = "apply() fixes it" if one.mended else one.note.rstrip(".")
        remarks.append(f"the installed packages conflict with each other ({one.fix.id}). {one.fix.summary} {remedy}")
    if options.json:
        output.as_json(stack, found, {}, remarks, code_output.as_json(findings))
    else:
        output.show_versions(stack)
        code_output.as_text(findings, remarks, options.all)
    stopped = findings.stops or not all(clash.mended for clash in clashes)
    return int(stopped or _exceeds(options, ["crash"] if findings.blockers or clashes else []))


def _verify(found: list[Diagnosis]) -> Proofs:
    from compatfix.doctor import verification

    modes = (verification.UNPATCHED, verification.PATCHED)
    tasks = [verification.Task.of(one.fix, mode) for one in found for mode in modes]
    proofs: Proofs = {}
    if tasks:
        print(f"Running {len(found)} probes on tiny models, unpatched and patched.", file=sys.stderr, flush=True)
    for done, (task, verdict, measured) in enumerate(verification.run(tasks), 1):
        proofs.setdefault(task.fix_id, {})[task.mode] = (verdict, measured)
        print(f"[{done}/{len(tasks)}] {task.fix_id}, {task.mode}: {verdict}", file=sys.stderr, flush=True)
    return proofs
