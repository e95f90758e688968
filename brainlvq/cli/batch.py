"""segment-batch: many studies, with shared tables and one review page."""

import argparse
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from brainlvq.cli.common import (
    EXIT_FAILURE,
    EXIT_SUCCESS,
    Parser,
    add_run_options,
    escape_control_characters,
    format_passed_over,
    load_settings,
    parse_path,
    print_warning,
    run_command,
    save_settings,
)
from brainlvq.errors import format_error
from brainlvq.names import ROLES
from brainlvq.settings import Settings

if TYPE_CHECKING:
    from brainlvq.io.writers.batch_files import Record, Row
    from brainlvq.workflows.batch.runner import Batch

PROG = "segment-batch"


def build_parser() -> Parser:
    """Return the command's argument parser, without importing NumPy."""
    parser = Parser(
        PROG,
        "Segment many brain MRI studies into one directory, with a table (volumes.tsv) and a review page (index.html). "
        "A failed study does not affect the others. Run the command again to resume, or to update after hand edits.",
        f"{PROG} STUDIES -o OUT [--change] [--jobs N] [--dry-run] [--scheduler ADDRESS] "
        "[--participant-label LABEL ...] [options]",
    )
    add = parser.add_argument_group("input").add_argument
    add(
        "studies",
        type=parse_path,
        metavar="STUDIES",
        help="a directory of NIfTI or DICOM studies, a BIDS dataset, or a CSV or TSV manifest",
    )
    add(
        "--participant-label",
        "--participant_label",
        nargs="+",
        action="extend",
        metavar="LABEL",
        help="only these participants, with or without sub-; such runs may share OUT",
    )
    add(
        "--prefer",
        action="append",
        metavar="TEXT",
        help="of two candidates for a contrast, select the one with TEXT in its name, such as run-2; may be repeated",
    )
    add(
        "--covariate",
        action="append",
        metavar="NAME",
        help="copy this column of the manifest or participants.tsv into the tables, like age, sex and group; "
        "may be repeated",
    )
    add("--marks", type=parse_path, metavar="FILE", help="remove the lesions rejected in these exported review marks")
    add = parser.add_argument_group("running").add_argument
    add(
        "--dry-run",
        action="store_true",
        help="list each study's files, grids, problems and unused scans, and segment nothing",
    )
    add("--change", action="store_true", help="also compare each participant's consecutive visits, in changes.tsv")
    add("-j", "--jobs", type=int, metavar="N", help="local processes to run (default: one for each core, up to 8)")
    add("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask scheduler")
    add_run_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = build_parser().parse_args(argv)
    return run_command(PROG, lambda: _execute_command(arguments), own_process=argv is None)


def _execute_command(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)

    from brainlvq.workflows.batch.runner import plan_batch

    batch = plan_batch(
        arguments.studies,
        arguments.out,
        participant_label=arguments.participant_label,
        prefer=arguments.prefer,
        covariate=arguments.covariate,
        marks=arguments.marks,
        change=arguments.change,
    )
    for warning in batch.warnings:
        print_warning(f"warning: {warning}")
    if arguments.dry_run:
        save_settings(arguments, settings)
        return _print_dry_run(batch, arguments.quiet)
    rows = _run_with_progress(batch, settings, arguments)
    pair_rows = [row["change"] for row in rows if row.get("change")]
    if not arguments.quiet:
        _print_lines(_format_summary(rows, pair_rows, Path(arguments.out)))
    return EXIT_FAILURE if any(row["cause"] for row in (*rows, *pair_rows)) else EXIT_SUCCESS


def _print_dry_run(batch: Batch, quiet: bool) -> int:
    counts = Counter[str]()
    root = f"{batch.source if batch.source.is_dir() else batch.source.parent}/"
    for row in batch.check_studies(format_error):
        pair = row.get("change") or {}
        counts["problem" if pair.get("cause") else row["status"]] += 1
        lines = [row["study"]]
        for role in (role for role in ROLES if row[role]):
            lines.append(f"  {role:<8} {row[role].removeprefix(root)}  {row[f'{role}_grid'] or ''}".rstrip())
        lines += [f"  {line.replace(root, '')}" for line in format_passed_over(row["passed_over"])]
        lines += [f"  {kind}: {row[key]}" for kind, key in (("warning", "warnings"), ("problem", "cause")) if row[key]]
        if pair:
            lines.append(f"  problem: {pair['cause']}" if pair["cause"] else f"  compared with {pair['earlier_study']}")
        if not quiet or row["cause"] or row["warnings"] or pair.get("cause"):
            _print_lines(lines)
    if not quiet:
        print(f"\n{_format_study_count(counts.total())}: {counts['ready']} ready, {counts['problem']} with problems")
    return EXIT_FAILURE if counts["problem"] else EXIT_SUCCESS


def _run_with_progress(batch: Batch, settings: Settings, arguments: argparse.Namespace) -> list[Row]:
    from tqdm import tqdm

    from brainlvq.io.dicom.export import IDENTITY_NOTICE

    tqdm.set_lock(threading.RLock())  # its default multiprocessing lock starts a resource tracker process
    is_terminal = sys.stdout.isatty()
    with tqdm(
        total=batch.task_count,
        unit="study",
        file=sys.stdout,  # stderr carries only warnings and errors
        disable=arguments.quiet,
        leave=not is_terminal,
        mininterval=0.1 if is_terminal else 10,
        smoothing=0.1,
    ) as progress_bar:

        def announce_start() -> None:
            save_settings(arguments, settings)
            if settings.dicom:
                progress_bar.clear()
                print_warning(f"warning: {IDENTITY_NOTICE}")

        def report_record(record: Record) -> None:
            name, cause = record.row["study"], record.row["cause"]
            messages = [f"warning: {name}: {notice}" for notice in record.notices]
            messages += [f"{name} {'was not compared' if record.is_pair else 'failed'}: {cause}"] if cause else []
            for message in messages:
                progress_bar.clear()
                print_warning(message)
            progress_bar.update()

        return batch.run(
            settings,
            jobs=arguments.jobs,
            scheduler=arguments.scheduler,
            overwrite=arguments.overwrite,
            on_record=report_record,
            on_start=announce_start,
        )


def _format_summary(rows: list[Row], pair_rows: list[Row], output_directory: Path) -> list[str]:
    from brainlvq.io.writers.batch_files import CHANGES_TABLE, PAGE, VOLUMES_TABLE

    counts = [f"{_format_study_count(len(rows))}: {_format_status_counts(rows)}"]
    paths = [f"Table:  {output_directory / VOLUMES_TABLE}"]
    if pair_rows:
        noun = "pair" if len(pair_rows) == 1 else "pairs"
        counts.append(f"{len(pair_rows)} {noun} of visits: {_format_status_counts(pair_rows)}")
        paths.append(f"Change: {output_directory / CHANGES_TABLE}")
    return [*counts, *paths, f"Review: {output_directory / PAGE}"]


def _format_status_counts(rows: list[Row]) -> str:
    counts = Counter(row["status"] for row in rows)
    text = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    warning_count = sum(bool(row["warnings"]) for row in rows)
    return text + (f"; {warning_count} with warnings, which the table lists" if warning_count else "")


def _format_study_count(count: int) -> str:
    return f"{count} {'study' if count == 1 else 'studies'}"


def _print_lines(lines: list[str]) -> None:
    print("\n".join(map(escape_control_characters, lines)))


if __name__ == "__main__":
    sys.exit(main())
