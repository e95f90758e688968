"""Everything besides the images that determines a result."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

from brainlvq.errors import InputError
from brainlvq.io.writers.atomic import write_atomically
from brainlvq.names import ENGINES

MIN_CLUSTERS = 3  # one for each tissue
MAX_CLUSTERS = 64
WEIGHT_FAMILIES = ("linear", "uniform")
WEIGHTED_ENGINES = ("owlvq", "owcluster")
SENSITIVITY_RANGE = (0.25, 4.0)
_M_RANGE = (1.01, 10.0)  # m = 1 is singular, and above 10 the weights u^m underflow
_FORMAT_KEY, _FORMAT_VERSION = "brainlvq_settings_version", 1
_SKIPPED_BY_PLAIN = {  # the stage that each setting needs
    "corrected": "bias correction",
    "template": "atlas registration",
    "cortex": "atlas registration",
    "lesion_sensitivity": "lesion detection",
}


@dataclass(frozen=True)
class Settings:
    """The options of `segment_volume`, `segment_batch`, `segment_change` and the commands.

    Parameters
    ----------
    engine : {"owlvq", "owcluster", "fcm", "fkcn", "fmig", "migsom", "gsom"}
        The clustering engine.
    clusters : int or "auto"
        The number of prototypes, 3 to 64. With "auto", validity indexes choose it.
    plain : bool
        Run the papers' steps alone: no atlas, bias correction, smoothing or lesion detection.
    probabilities, corrected : bool
        Also save the partial-volume fractions, and the bias-corrected scans.
    seed : int
        The seed of the training sample.
    m : float, optional
        The fuzzifier, 1.01 to 10. By default the engine's.
    weights : {"linear", "uniform"} or sequence of float, optional
        The rank weights of owlvq and owcluster. A sequence must not increase, and trailing zeros are dropped.
    eliminated : float, optional
        The fraction of ranks, 0 to 1, to which a weight family gives zero weight.
    lesion_sensitivity : float
        0.25 to 4. Values above 1 detect fainter lesions.
    template, filled, cortex, dicom : bool
        Also save results in MNI space, the lesion-filled T1, cortical parcels and thickness, and DICOM objects.

    Raises
    ------
    InputError
        If a value is out of range, or would have no effect.

    Examples
    --------
    >>> Settings(engine="fcm").updated(clusters=3).clusters
    3
    """

    engine: str = "owlvq"
    clusters: int | Literal["auto"] = 16
    plain: bool = False
    probabilities: bool = False
    corrected: bool = False
    seed: int = 0
    m: float | None = None
    weights: str | tuple[float, ...] | None = None
    eliminated: float | None = None
    lesion_sensitivity: float = 1.0
    template: bool = False
    filled: bool = False
    cortex: bool = False
    dicom: bool = False

    def __post_init__(self) -> None:
        for name, value in self._validate_values().items():
            object.__setattr__(self, name, value)
        self._validate_combination()

    def updated(self, /, **options: Any) -> Self:
        """Return a copy with `options` changed."""
        names = [field.name for field in fields(self)]
        if unknown := [name for name in options if name not in names]:
            raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(names)}")
        return replace(self, **options)

    def to_dict(self) -> dict[str, Any]:
        """Return every option as a JSON value."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `load` and `--settings` read. An existing `path` must be a settings file."""
        check_settings_path(path)
        write_atomically(Path(path), json.dumps({_FORMAT_KEY: _FORMAT_VERSION, **self.to_dict()}, indent=2) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a settings file, or the settings in a report.json. Omitted options keep their defaults."""
        content = _read_json_object(Path(path))
        options = content["settings"] if isinstance(content.get("settings"), dict) else content
        if (version := options.pop(_FORMAT_KEY, _FORMAT_VERSION)) != _FORMAT_VERSION:
            raise InputError(f"{path}: its settings format is {version!r}, not {_FORMAT_VERSION}; upgrade brainlvq")
        try:
            return cls().updated(**options)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _validate_values(self) -> dict[str, Any]:
        """Return the options as built-in types, so that equal settings compare and serialise equally."""
        if not isinstance(self.engine, str) or self.engine not in ENGINES:
            raise InputError(f"engine must be one of {', '.join(ENGINES)}, not {self.engine!r}")
        is_auto = isinstance(self.clusters, str) and self.clusters == "auto"
        return {
            **{name: _validate_flag(name, getattr(self, name)) for name in BOOLEAN_SETTINGS},
            "clusters": "auto"
            if is_auto
            else _validate_integer("clusters", self.clusters, MIN_CLUSTERS, MAX_CLUSTERS, "'auto' or "),
            "seed": _validate_integer("seed", self.seed, 0, 2**32 - 1),
            "m": None if self.m is None else _validate_number("m", self.m, *_M_RANGE),
            "weights": None if self.weights is None else _validate_weights(self.weights),
            "eliminated": None if self.eliminated is None else _validate_number("eliminated", self.eliminated, 0, 1),
            "lesion_sensitivity": _validate_number("lesion_sensitivity", self.lesion_sensitivity, *SENSITIVITY_RANGE),
        }

    def _validate_combination(self) -> None:
        for name in ("weights", "eliminated"):
            if getattr(self, name) is not None and self.engine not in WEIGHTED_ENGINES:
                raise InputError(f"{name} applies to {' and '.join(WEIGHTED_ENGINES)}, not to engine {self.engine}")
        if isinstance(self.weights, tuple):
            if self.eliminated is not None:
                raise InputError("eliminated applies to a weight family, not to a list of weights; give one of them")
            max_ranks = MIN_CLUSTERS if self.clusters == "auto" else self.clusters
            if len(self.weights) > max_ranks:
                raise InputError(
                    f"weights has {len(self.weights)} non-zero values, but clusters={self.clusters} allows {max_ranks}"
                )
        for name, stage in _SKIPPED_BY_PLAIN.items():
            if self.plain and getattr(self, name) != getattr(Settings, name):
                raise InputError(f"{name} does not apply with plain, which skips {stage}")


BOOLEAN_SETTINGS = tuple(field.name for field in fields(Settings) if field.default is False)


def resolve_settings(settings: Settings | None, options: dict[str, Any]) -> Settings:
    """Return the API's `settings` argument, or the defaults, updated with `options`."""
    if not isinstance(settings, Settings | None):
        raise InputError(f"settings must be a Settings, such as Settings.load(path) returns, not {settings!r}")
    return (settings or Settings()).updated(**options)


def check_settings_path(path: str | os.PathLike[str]) -> None:
    """Raise InputError if `path` exists and is not a settings file."""
    if Path(path).exists() and _FORMAT_KEY not in _read_json_object(Path(path)):
        raise InputError(f"{path}: exists and is not a settings file; choose another name")


def _validate_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def _is_in_range(value: Any, minimum: float, maximum: float) -> bool:
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and minimum <= value <= maximum


def _validate_integer(name: str, value: Any, minimum: int, maximum: int, alternative: str = "") -> int:
    """Accept 16.0 as 16, since JSON does not distinguish them."""
    if not _is_in_range(value, minimum, maximum) or value != int(value):
        raise InputError(f"{name} must be {alternative}an integer from {minimum} to {maximum}, not {value!r}")
    return int(value)


def _validate_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    if not _is_in_range(value, minimum, maximum):
        raise InputError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}")
    return float(value)


def _validate_weights(value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str) and value in WEIGHT_FAMILIES:
        return value
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"weights must be {', '.join(WEIGHT_FAMILIES)} or a list of numbers, not {value!r}")
    weights = [_validate_number("each of the weights", weight, 0, math.inf) for weight in value]
    if not 0 < sum(weights) < math.inf or any(later > earlier for earlier, later in pairwise(weights)):
        raise InputError(f"weights must be finite, start above 0 and never increase, unlike {weights}")
    return tuple(weight for weight in weights if weight > 0)


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {str(error.strerror).lower()}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a settings file, as it is not JSON ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: not a settings file, as it contains no JSON object")
    return content
