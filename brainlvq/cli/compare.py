"""segment-compare: score label images against references."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from brainlvq.cli.common import EXIT_SUCCESS, Parser, escape_control_characters, parse_path, print_warning, run_command
from brainlvq.errors import InputError
from brainlvq.names import LESION

PROG = "segment-compare"
_TABLE_COLUMNS = {  # the heading and format of each column that the plain table shows
    "label": ("Label", "d"),
    "name": ("Name", "s"),
    "studies": ("Studies", "d"),
    "dice": ("Dice", ".4f"),
    "worst_dice": ("Worst", ".4f"),
    "worst_study": ("Worst study", "s"),
    "hd95_mm": ("HD95 mm", ".2f"),
    "volume_ml": ("Volume mL", ".2f"),
    "reference_ml": ("Reference mL", ".2f"),
    "volume_error_percent": ("Error %", "+.1f"),
    "volume_bias_percent": ("Bias %", "+.1f"),
    "volume_correlation": ("r", ".3f"),
}


def build_parser() -> Parser:
    parser = Parser(
        PROG,
        "Score a label map against a reference: Dice, HD95 in mm and volume error for each label, and lesion-wise F1.",
        f"{PROG} LABELS REFERENCE [options]",
    )
    add = parser.add_argument
    add("labels", type=parse_path, metavar="LABELS", help="the label map to score, such as dseg.nii.gz")
    add("reference", type=parse_path, metavar="REFERENCE", help="the reference labels, on any grid in the same space")
    add(
        "--cohort",
        action="store_true",
        help="score every study that matches {study} in both paths, with each label's volume bias and correlation",
    )
    mapping: dict[str, Any] = {"type": _parse_mapping, "action": "extend", "default": [], "metavar": "OLD=NEW,..."}
    add("--map", **mapping, help="renumber LABELS, as in 4=3")
    add("--map-reference", **mapping, help="renumber REFERENCE, as in 1=4, or '*=4' for every non-zero label")
    add("--only", type=_parse_labels, action="extend", metavar="N,...", help="score these labels alone")
    add("--within-reference", action="store_true", help="score only where the reference is not 0")
    add("--lesion-label", type=int, metavar="N", help=f"the label scored by lesion (default: {LESION})")
    add("--format", choices=("table", "tsv", "json"), default="table", help="how to print the scores (default: table)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if any(len(dict(pairs)) < len(set(pairs)) for pairs in (arguments.map, arguments.map_reference)):
        parser.error("a label is mapped to two different numbers")
    return run_command(PROG, lambda: _print_comparison(arguments), own_process=argv is None)


def _print_comparison(arguments: argparse.Namespace) -> int:
    from brainlvq.io.writers.tables import format_table
    from brainlvq.workflows.compare import COHORT_COLUMNS, COLUMNS, compare_cohort, compare_labels

    options = {name: getattr(arguments, name) for name in ("only", "within_reference", "lesion_label")}
    options |= {"label_map": dict(arguments.map), "reference_map": dict(arguments.map_reference)}
    columns = COHORT_COLUMNS if arguments.cohort else COLUMNS
    if arguments.cohort:
        rows = compare_cohort(_pair_studies(arguments.labels, arguments.reference), **options)
    else:
        rows = compare_labels(arguments.labels, arguments.reference, **options)
    in_reference = [row["label"] for row in rows if row["reference_ml"]]
    if len(rows) > 2 and len(in_reference) == 1 and in_reference != [LESION] and not arguments.map_reference:
        hint = f"--map-reference {in_reference[0]}={LESION} --only {LESION}"
        print_warning(f"warning: the reference has one label; for lesions, add {hint}")
    if arguments.format == "tsv":
        print(format_table(columns, rows), end="")
    else:
        print(json.dumps(rows, indent=2) if arguments.format == "json" else _format_aligned_table(columns, rows))
    return EXIT_SUCCESS


def _pair_studies(labels_pattern: str, reference_pattern: str) -> dict[str, tuple[str, str]]:
    """Pair the files that match the two patterns by study, and warn of the studies that lack either."""
    from brainlvq.workflows.compare import find_cohort_files

    labels, references = find_cohort_files(labels_pattern), find_cohort_files(reference_pattern)
    if labels.keys().isdisjoint(references):
        raise InputError(f"no study matches both {labels_pattern} (such as {min(labels)}) and {reference_pattern}")
    for kind, missing in (("labels", references.keys() - labels), ("reference", labels.keys() - references)):
        if missing:
            print_warning(f"warning: not scored, for lack of the {kind}: {', '.join(sorted(missing))}")
    return {study: (path, references[study]) for study, path in labels.items() if study in references}


def _format_aligned_table(columns: Sequence[str], rows: list[dict[str, Any]]) -> str:
    layout = {column: _TABLE_COLUMNS[column] for column in columns if column in _TABLE_COLUMNS}
    fields = [[heading for heading, _ in layout.values()]]
    fields += [[_format_value(row[column], style) for column, (_, style) in layout.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*fields, strict=True)]
    lines = ["  ".join(map(str.rjust, line, widths, strict=True)) for line in fields]
    for row in rows:
        if row.get("lesions", row["lesion_f1"]) is not None:
            f1, precision, recall = (
                _format_value(row[f"lesion_{key}"], ".3f") for key in ("f1", "precision", "recall")
            )
            counts = "{lesions} found, {reference_lesions} in the reference" if "lesions" in row else "means"
            lines += ["", f"Lesion-wise F1 {f1}, precision {precision}, recall {recall} ({counts.format(**row)})"]
    return "\n".join(lines)


def _format_value(value: Any, style: str) -> str:
    return "n/a" if value is None else escape_control_characters(format(value, style))


def _parse_labels(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of labels like 2,3") from None


def _parse_mapping(text: str) -> list[tuple[int | str, int]]:
    try:
        pairs = [pair.replace(":", "=").split("=") for pair in text.split(",")]
        return [("*" if old.strip() == "*" else int(old), int(new)) for old, new in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of pairs like 1=3,3=1") from None


if __name__ == "__main__":
    sys.exit(main())
