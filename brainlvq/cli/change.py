"""segment-change: compare two visits of one person."""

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
from brainlvq.names import KIND_NAMES
from brainlvq.settings import BOOLEAN_SETTINGS

if TYPE_CHECKING:
    from brainlvq.workflows.existing import SaveResult

PROG = "segment-change"


def build_parser() -> Parser:
    parser = Parser(
        PROG,
        "Compare two visits of one person: the percent volume change of the brain and its structures and, given a "
        "FLAIR at both, the lesions that are new, enlarged, shrunk or gone. The contrasts that both visits have are "
        "used, and results are on the grid of the later visit's first.",
        f"{PROG} EARLIER LATER -o OUT [options]",
    )
    parser.conflict_handler = "resolve"
    add = parser.add_argument_group("input").add_argument
    for visit in ("earlier", "later"):
        add(visit, type=parse_path, metavar=visit.upper(), help="a directory of images or DICOM, or a zip of DICOM")
    add(
        "--interval-days",
        type=float,
        metavar="N",
        help="the time between the visits, for annual rates (default: from BIDS, dated directory names or DICOM)",
    )
    add_run_options(parser)
    for name in BOOLEAN_SETTINGS:  # hidden from the help, and rejected with a reason
        add(f"--{name}", action="store_true", default=None, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return run_command(PROG, lambda: _run_comparison(arguments), own_process=argv is None)


def _run_comparison(arguments: argparse.Namespace) -> int:
    from brainlvq.workflows.pair import compare_to_directory, find_study_pair
    from brainlvq.workflows.pair_inputs import get_pair_settings, validate_pair_options

    validate_pair_options(vars(arguments))
    settings, directory = get_pair_settings(load_settings(arguments)), Path(arguments.out)
    pair = find_study_pair(arguments.earlier, arguments.later, arguments.interval_days, directory)
    progress = None if arguments.quiet else print_stage
    saved = compare_to_directory(pair, directory, settings, overwrite=arguments.overwrite, progress=progress)
    save_settings(arguments, settings)
    for warning in saved.warnings:
        print_warning(f"warning: {warning}")
    if not arguments.quiet:
        print("\n".join(map(escape_control_characters, _format_summary(saved, directory))))
    return EXIT_SUCCESS


def _format_summary(saved: SaveResult, directory: Path) -> list[str]:
    report = saved.report
    lines = [f"Compared: {' + '.join(report['contrasts'])}", *format_passed_over(report["passed_over"]), ""]
    suffixes = ("", "_per_year") if report["interval_days"] else ("",)
    if report["interval_days"]:
        lines.append(f"{f'{report["interval_days"]:g} days':<12}{'change':>9}{'per year':>9}")
    columns = [
        {"brain": report[f"brain_change_percent{suffix}"], "ventricles": report[f"ventricle_change_percent{suffix}"]}
        | report[f"structure_change_percent{suffix}"]
        for suffix in suffixes
    ]
    for name in columns[0]:
        fields = ("n/a" if column[name] is None else f"{column[name]:+.2f}%" for column in columns)
        lines.append(f"{name.capitalize():<12}" + "".join(f"{field:>9}" for field in fields))
    if report["new_count"] is not None:
        lines += ["", f"{'Lesions':<12}{'count':>9}{'mL':>9}"]
        lines += [f"{kind:<12}{report[f'{kind}_count']:>9}{report[f'{kind}_ml']:>9.2f}" for kind in KIND_NAMES.values()]
    if report["later_lesion_ml"] is not None:
        lines += [f"{f'{visit} load':<21}{report[f'{visit}_lesion_ml']:>9.2f}" for visit in ("earlier", "later")]
    kept = f"Results of the same visits and settings are already in {directory}, and were left alone"
    return [*lines, "", f"Results are in {directory}" if saved.status == "done" else kept]


if __name__ == "__main__":
    sys.exit(main())
