"""Colour tables for the label images, in the format that each viewer loads."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from brainlvq.io.plotting.legends import Legend, LegendEntry
from brainlvq.io.writers.atomic import make_unique_token

COLOUR_DIRECTORY = "colours"

type LineFormatter = Callable[[int, LegendEntry], str]


def _replace_spaces(name: str) -> str:
    return name.replace(" ", "_")


# Each viewer's file suffix, header, and line for a label. FreeSurfer's last number is transparency, not opacity.
_FORMATS: dict[str, tuple[str, LineFormatter]] = {
    "itksnap.label": (
        '# ITK-SnAP Label Description File\n0 0 0 0 0 0 0 "Clear Label"\n',
        lambda number, entry: '{} {} {} {} 1 1 1 "{}"'.format(number, *entry.colour, entry.name),
    ),
    "fsleyes.lut": (
        "",
        lambda number, entry: "{} {} {} {} {}".format(number, *(round(v / 255, 5) for v in entry.colour), entry.name),
    ),
    "freeview.txt": (
        "0 Unknown 0 0 0 0\n",
        lambda number, entry: "{} {} {} {} {} 0".format(number, _replace_spaces(entry.name), *entry.colour),
    ),
    "slicer.ctbl": (
        "# Color table file\n0 Background 0 0 0 0\n",
        lambda number, entry: "{} {} {} {} {} 255".format(number, _replace_spaces(entry.name), *entry.colour),
    ),
}


def write_colour_tables(out: Path, legends: Mapping[str, Legend]) -> None:
    """Write the colour tables that are missing. All studies in `out` share them, and users may change them."""
    directory, staging = out / COLOUR_DIRECTORY, out / f".{COLOUR_DIRECTORY}-{make_unique_token()}.partial"
    missing = {
        f"{kind}_{suffix}": header + "".join(f"{format_line(*item)}\n" for item in legend.items())
        for kind, legend in legends.items()
        for suffix, (header, format_line) in _FORMATS.items()
        if not (directory / f"{kind}_{suffix}").exists()
    }
    if not missing:
        return
    try:
        staging.mkdir()
        for name, text in missing.items():
            (staging / name).write_text(text)
        with suppress(FileExistsError, NotADirectoryError):  # a user's file has the directory's name
            directory.mkdir(exist_ok=True)
            for name in missing:
                (staging / name).rename(directory / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
