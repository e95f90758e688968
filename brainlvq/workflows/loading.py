"""Opening the saved results of a study or a pair of visits."""

import os
import re
from typing import TYPE_CHECKING

from brainlvq.errors import InputError
from brainlvq.io.images.sources import check_path
from brainlvq.io.writers.report import read_generator
from brainlvq.io.writers.study_files import REPORT
from brainlvq.workflows.existing import ResultFiles
from brainlvq.workflows.result import SegmentationResult
from brainlvq.workflows.stored import StoredStudy

if TYPE_CHECKING:
    from brainlvq.workflows.pair_result import ChangeResult


def load_result(out: str | os.PathLike[str], *, prefix: str | None = None) -> SegmentationResult | ChangeResult:
    """Open saved results of any release, without the scans and without segmenting again.

    Parameters
    ----------
    out : str or path-like
        The output directory of `segment-volume` or `segment-change`, or one study's directory in a batch.
    prefix : str, optional
        The start of the file names, such as "sub-01_". Needed only if `out` holds several studies.

    Returns
    -------
    SegmentationResult or ChangeResult
        Its images and figures include hand edits. Nothing in `out` is changed.

    Raises
    ------
    InputError
        If `out` holds no finished result, or several and `prefix` is omitted.

    Examples
    --------
    >>> load_result("results/p01").volumes_ml["GM"]  # doctest: +SKIP
    642.3
    """
    directory = check_path(out, "out")
    prefixes = [
        path.name.removesuffix(REPORT)
        for path in sorted(directory.glob(f"*{REPORT}"))
        if read_generator(path)
        and (not re.match(r"kept\d+-", path.name) if prefix is None else path.name == f"{prefix}{REPORT}")
    ]
    if len(prefixes) > 1:
        raise InputError(f"{directory}: holds {len(prefixes)} results; choose one with prefix, from {prefixes[:5]}")
    if not prefixes:
        raise InputError(
            f"{directory}: holds no {prefix or ''}{REPORT} of brainlvq; give the output directory of one study"
        )
    files = ResultFiles(directory, prefixes[0])
    if (report := files.read_report()) is None:
        from brainlvq.workflows.pair_result import load_pair_result

        return load_pair_result(directory)
    if not files.is_complete_report(report):
        raise InputError(f"{files.get_path(REPORT)}: has lost entries, so its results cannot be opened")
    return SegmentationResult(StoredStudy(files, report))
