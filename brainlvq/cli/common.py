"""What the commands share: parsing, the settings options, messages and exit statuses. Nothing here imports NumPy."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from brainlvq.errors import BrainLVQError, InputError, format_error, is_out_of_memory
from brainlvq.io.images.nibabel_import import import_nibabel_without_pydicom
from brainlvq.logs import disable_verbose_logging, enable_verbose_logging, logger
from brainlvq.names import ENGINES
from brainlvq.process import tune_process
from brainlvq.settings import (
    MAX_CLUSTERS,
    MIN_CLUSTERS,
    SENSITIVITY_RANGE,
    WEIGHT_FAMILIES,
    Settings,
    check_settings_path,
)
from brainlvq.version import __version__

EXIT_SUCCESS, EXIT_FAILURE, EXIT_BAD_INPUT = 0, 1, 2
_EPILOG = "Exit status: 0 done; 2 bad usage or bad input; 1 anything else. For research only."
_OPTIONAL_OUTPUTS = {
    "probabilities": "partial-volume fractions",
    "corrected": "the bias-corrected images",
    "template": "results in MNI space, and the transforms",
    "filled": "the T1 with its lesions filled",
    "cortex": "cortical parcels and thickness",
    "dicom": "DICOM objects, for DICOM input; they identify the patient",
}


class Parser(argparse.ArgumentParser):
    """A parser with --version and --verbose whose errors are one line. Options are never abbreviated."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, _EPILOG, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"{prog} (brainlvq) {__version__}")
        self.add_argument(
            "--verbose", action=_VerboseAction, nargs=0, help="log each stage's time and any traceback to stderr"
        )

    def error(self, message: str) -> NoReturn:
        disable_verbose_logging()
        self.exit(
            EXIT_BAD_INPUT, f"{self.prog}: error: {escape_control_characters(message)} (see {self.prog} --help)\n"
        )


class _VerboseAction(argparse.Action):
    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        enable_verbose_logging()


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add -o, --overwrite, --quiet and the options that `load_settings` reads."""
    add = parser.add_argument_group("output").add_argument
    add("-o", "--out", "--output", required=True, type=parse_path, metavar="OUT", help="the output directory")
    add("--overwrite", action="store_true", help="replace finished results; edited files are kept as keptN-NAME")
    for name, content in _OPTIONAL_OUTPUTS.items():
        add(f"--{name}", action="store_true", default=None, help=f"also write {content}")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")

    default = Settings()
    add = parser.add_argument_group("method").add_argument
    add("--engine", type=str.lower, choices=ENGINES, help=f"the clustering engine (default: {default.engine})")
    add(
        "--clusters",
        type=_parse_number,
        metavar="N|auto",
        help=f"the number of prototypes, {MIN_CLUSTERS} to {MAX_CLUSTERS}, or auto to let validity indexes choose "
        f"(default: {default.clusters})",
    )
    add(
        "--plain",
        action="store_true",
        default=None,
        help="the papers' steps alone: no atlas, bias correction or smoothing",
    )
    add(
        "--lesion-sensitivity",
        type=float,
        metavar="S",
        help="above 1 detects fainter lesions, below 1 only clearer ones; {:g} to {:g} (default: 1)".format(
            *SENSITIVITY_RANGE
        ),
    )
    add("--seed", type=_parse_number, metavar="N", help=f"seed of the training sample (default: {default.seed})")
    add("--m", type=float, help="the fuzzifier, above 1; if it is annealed, its initial value (default: the engine's)")
    add(
        "--weights",
        type=_parse_weights,
        metavar="W",
        help="owlvq and owcluster: linear, uniform or a list like 0.6,0.3,0.1",
    )
    add("--eliminated", type=float, metavar="FRACTION", help="owlvq and owcluster: the fraction of ranks of weight 0")
    add("--settings", type=parse_path, metavar="FILE", help="start from a settings file or a report.json; options win")
    add("--save-settings", type=parse_path, metavar="FILE", help="write the settings in effect to FILE")


def load_settings(arguments: argparse.Namespace) -> Settings:
    """Return the --settings file, if any, updated with the options, and check the path of --save-settings."""
    options = {field.name: value for field in fields(Settings) if (value := getattr(arguments, field.name)) is not None}
    settings = (Settings.load(arguments.settings) if arguments.settings else Settings()).updated(**options)
    if arguments.save_settings:
        check_settings_path(arguments.save_settings)
    return settings


def save_settings(arguments: argparse.Namespace, settings: Settings) -> None:
    """Write the file of --save-settings. Call this once the input is accepted, since exit 2 must write nothing."""
    if arguments.save_settings:
        settings.save(arguments.save_settings)


def run_command(prog: str, work: Callable[[], int], *, own_process: bool = False) -> int:
    """Return the exit status of `work`, and print any failure as one line on stderr."""
    if own_process:
        tune_process()
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # cleans up as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for paths that the locale cannot encode
    try:
        import_nibabel_without_pydicom()
        status = work()
        sys.stdout.flush()
        return status
    except BrainLVQError as error:
        status = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE
        return _report_failure(prog, format_error(error), status)
    except KeyboardInterrupt:
        return _report_failure(prog, "interrupted; run the same command again to finish")
    except BrokenPipeError:  # the reader exited, as `head` does; the flush at exit would raise again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
    except Exception as error:
        logger.debug("unexpected error", exc_info=error)
        if is_out_of_memory(error):
            return _report_failure(prog, "out of memory; raise the limit, or crop or downsample the images")
        return _report_failure(prog, f"{_describe_bug(error)}; this is a bug, so please report it with --verbose")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        disable_verbose_logging()


def print_warning(message: str) -> None:
    """Print a warning or an error as one line on stderr."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def print_stage(stage: str) -> None:
    """Print the name of a stage on stdout, so that stderr contains only warnings and errors."""
    print(f"{stage[:1].upper()}{stage[1:]} ...", flush=True)


def escape_control_characters(text: str) -> str:
    r"""Return `text` as one line without terminal control sequences, which a file name may contain.

    >>> print(escape_control_characters("a\nb"))
    a\nb
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_passed_over(entries: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return one line for each entry of a report's `passed_over`."""
    return [f"passed over: {entry['name']}: {entry['reason']}" for entry in entries]


def parse_path(text: str) -> str:
    """Reject an empty argument, so that an unset shell variable does not mean the working directory."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _describe_bug(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "brainlvq" in Path(frame.filename).parts]
    return f"{type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno} ({error})"


def _report_failure(prog: str, message: str, status: int = EXIT_FAILURE) -> int:
    print_warning(f"{prog}: error: {message}")
    return status


def _parse_number(text: str) -> float | str:
    """Return `text` as a number if it is one. Settings validates the value."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text.lower()


def _parse_weights(text: str) -> str | tuple[float, ...]:
    try:
        return text if text in WEIGHT_FAMILIES else tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(WEIGHT_FAMILIES)} or a list of numbers") from None
