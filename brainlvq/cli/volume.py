"""segment-volume: one study."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from brainlvq.cli.common import (
    EXIT_SUCCESS,
    Parser,
    add_run_options,
    escape_control_characters,
    format_passed_over,
    load_settings,
    parse_path,
    print_stage,
    print_warning,
    run_command,
    save_settings,
)
from brainlvq.names import BRAIN_MASK, CONTRASTS, LABEL_NAMES, LESION, LESION_MASK, ROLES, T1C, get_option_name

if TYPE_CHECKING:
    from brainlvq.workflows.existing import SaveResult

PROG = "segment-volume"
_ROLE_HELP = {
    T1C: "the post-contrast T1 scan",
    BRAIN_MASK: "a brain mask on any grid (default: the brain is extracted)",
    LESION_MASK: "your own lesions, on any grid",
}
_STATUS_MESSAGES = {
    "done": "Results are in {out}",
    "kept": "Results of the same inputs and settings are already in {out}, and were left alone",
    "edited": "The labels in {out} were edited by hand. The edit was kept, and this table counts it",
}


def build_parser() -> Parser:
    parser = Parser(
        PROG,
        "Segment one brain MRI study into tissues, named structures and, given a FLAIR, lesions. Scans may be "
        f"raw or stripped. Results are on the grid of the first given of {', '.join(CONTRASTS)}.",
        f"{PROG} {' '.join(f'[{get_option_name(contrast)} FILE]' for contrast in CONTRASTS)} -o OUT [options]\n"
        f"       {PROG} STUDY -o OUT [options]",
    )
    add = parser.add_argument_group("input").add_argument
    add(
        "study",
        nargs="?",
        type=parse_path,
        metavar="STUDY",
        help="a directory of images or DICOM, or a zip of DICOM, in which to find the contrasts not given by name",
    )
    for role in ROLES:
        help_text = _ROLE_HELP.get(role, f"the {role} scan")
        add(get_option_name(role), dest=role, action=_StoreOnceAction, type=parse_path, metavar="FILE", help=help_text)
    add_run_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.study is None and not any(getattr(arguments, contrast) for contrast in CONTRASTS):
        parser.error(f"give a study directory, or at least one of {', '.join(map(get_option_name, CONTRASTS))}")
    return run_command(PROG, lambda: _run_study(arguments), own_process=argv is None)


class _StoreOnceAction(argparse.Action):
    """Reject a repeated option: a second --t1 is a typo for --t2, and argparse would keep only the last."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option_string} is given twice")
        setattr(namespace, self.dest, values)


def _run_study(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)

    from brainlvq.io.dicom.export import IDENTITY_NOTICE
    from brainlvq.io.discovery.search import find_study
    from brainlvq.workflows.study import segment_to_directory

    study = find_study(arguments.study, {role: getattr(arguments, role) for role in ROLES}, Path(arguments.out))
    progress = None if arguments.quiet else print_stage
    saved = segment_to_directory(study, arguments.out, settings, overwrite=arguments.overwrite, progress=progress)
    for warning in (*saved.warnings, *([IDENTITY_NOTICE] if settings.dicom else [])):
        print_warning(f"warning: {warning}")
    save_settings(arguments, settings)
    if not arguments.quiet:
        print(_format_summary(saved, arguments.out, list_inputs=arguments.study is not None))
    return EXIT_SUCCESS


def _format_summary(saved: SaveResult, out: str, list_inputs: bool) -> str:
    report = saved.report
    lines = [f"{role:<6} {entry['name']}" for role, entry in report["inputs"].items()] if list_inputs else []
    lines += [*format_passed_over(report["passed_over"]), "", f"{'Tissue':<7}{'mL':>9}"]
    for name, volume_ml in saved.volumes_ml.items():
        lines.append(f"{name:<7}{'n/a' if volume_ml is None else f'{volume_ml:.2f}':>9}")
        if name == LABEL_NAMES[LESION] and saved.lesion_count:
            lines[-1] += f"  ({saved.lesion_count} found; abnormal signal, not a diagnosis)"
    if report["icv_ml"]:
        lines.append(f"{'ICV':<7}{report['icv_ml']:>9.2f}{'  (estimated)' if report['icv_estimated'] else ''}")
    lines += ["", _STATUS_MESSAGES[saved.status].format(out=out)]
    return "\n".join(map(escape_control_characters, lines))


if __name__ == "__main__":
    sys.exit(main())
