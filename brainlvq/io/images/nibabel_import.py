"""Import nibabel without its slowest dependency."""

import sys
from importlib import import_module


def import_nibabel_without_pydicom() -> None:
    """Import nibabel with pydicom hidden, which halves its import time and affects only DICOM header extensions.

    Call it only in brainlvq's own processes: a user's process needs all of nibabel.
    """
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            import_module("nibabel")
        finally:
            del sys.modules["pydicom"]
