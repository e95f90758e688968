"""Brain MRI segmentation into tissues, structures, lesions and tumour parts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from brainlvq.errors import BrainLVQError, ExistingResultsError, FitError, InputError, OutputError
from brainlvq.settings import Settings
from brainlvq.version import __version__

if TYPE_CHECKING:
    from brainlvq.workflows.batch.runner import segment_batch
    from brainlvq.workflows.compare import compare_cohort, compare_labels
    from brainlvq.workflows.loading import load_result
    from brainlvq.workflows.pair import segment_change
    from brainlvq.workflows.pair_result import ChangeResult
    from brainlvq.workflows.result import SegmentationResult
    from brainlvq.workflows.study import segment_volume

__all__ = [
    "BrainLVQError",
    "ChangeResult",
    "ExistingResultsError",
    "FitError",
    "InputError",
    "OutputError",
    "SegmentationResult",
    "Settings",
    "__version__",
    "compare_cohort",
    "compare_labels",
    "load_result",
    "segment_batch",
    "segment_change",
    "segment_volume",
]

# Imported on first use, so that `--help` does not wait for NumPy.
_LAZY_MODULES = {
    "segment_volume": "workflows.study",
    "segment_batch": "workflows.batch.runner",
    "segment_change": "workflows.pair",
    "ChangeResult": "workflows.pair_result",
    "load_result": "workflows.loading",
    "compare_cohort": "workflows.compare",
    "compare_labels": "workflows.compare",
    "SegmentationResult": "workflows.result",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'brainlvq' has no attribute {name!r}")
    return getattr(import_module(f"brainlvq.{_LAZY_MODULES[name]}"), name)
