"""The files of one study's results: their names, columns and signatures."""

from collections.abc import Collection
from pathlib import Path

from brainlvq.io.dicom.export import DICOM_NAMES, is_brainlvq_dicom
from brainlvq.io.images.nifti import has_brainlvq_gzip_comment
from brainlvq.io.plotting.legends import (
    PARCEL_LEGEND,
    STRUCTURE_LEGEND,
    TISSUE_LEGEND,
    TUMOUR_LEGEND,
    make_numbered_legend,
)
from brainlvq.io.plotting.png import has_png_signature
from brainlvq.io.writers.report import REPORT_SIGNATURE
from brainlvq.names import CONTRASTS, CSF, FLAIR, GM, LESION, LESION_MASK, MAP_ENGINES, PART_COLUMNS, T1C, WM
from brainlvq.settings import MAX_CLUSTERS, Settings

LABELS = "dseg.nii.gz"
LABEL_TABLE = "dseg.tsv"
CLUSTERS = "desc-clusters_dseg.nii.gz"
CLUSTER_TABLE = "desc-clusters_dseg.tsv"
STRUCTURE_LABELS = "desc-structures_dseg.nii.gz"
STRUCTURE_TABLE = "desc-structures_dseg.tsv"
LESION_NUMBERS = "desc-lesions_dseg.nii.gz"
LESION_NUMBER_TABLE = "desc-lesions_dseg.tsv"
TUMOUR_LABELS = "desc-tumour_dseg.nii.gz"
TUMOUR_TABLE = "desc-tumour_dseg.tsv"
PARCEL_LABELS = "desc-parcels_dseg.nii.gz"
PARCEL_TABLE = "desc-parcels_dseg.tsv"
PARCEL_PICTURE = "desc-parcels_dseg.png"
THICKNESS = "thickness.nii.gz"
FILLED = "desc-filled_T1w.nii.gz"
MASK = "desc-brain_mask.nii.gz"
OVERLAY = "overlay.png"
VOLUME_TABLE = "volumes.tsv"
LESION_TABLE = "lesions.tsv"
REPORT = "report.json"
MAP_PICTURE = "map.png"
VALIDITY_PICTURE = "validity.png"

ABBREVIATIONS = {CSF: "CSF", GM: "GM", WM: "WM", LESION: "L"}
PROBABILITIES = {label: f"label-{abbreviation}_probseg.nii.gz" for label, abbreviation in ABBREVIATIONS.items()}
CORRECTED = {name: f"{kind.bids_entity}desc-corrected_{kind.bids_suffix}.nii.gz" for name, kind in CONTRASTS.items()}

TEMPLATE = "MNI152NLin2009cSym"
TEMPLATE_LABELS = f"space-{TEMPLATE}_dseg.nii.gz"
TEMPLATE_THICKNESS = f"space-{TEMPLATE}_thickness.nii.gz"
MODULATED = {name: f"space-{TEMPLATE}_label-{name}_desc-modulated_probseg.nii.gz" for name in ("GM", "WM")}
TO_TEMPLATE = f"from-orig_to-{TEMPLATE}_mode-image_xfm.nii.gz"
FROM_TEMPLATE = f"from-{TEMPLATE}_to-orig_mode-image_xfm.nii.gz"

EDITABLE_NAMES = (LABELS, TUMOUR_LABELS, STRUCTURE_LABELS)
CORTEX_NAMES = (PARCEL_PICTURE, TEMPLATE_THICKNESS, THICKNESS, PARCEL_LABELS, PARCEL_TABLE)
FRACTION_NAMES = (*PROBABILITIES.values(), *MODULATED.values())
# These depend on the labels, and so follow hand edits.
DERIVED_NAMES = (
    *(OVERLAY, VOLUME_TABLE, LESION_TABLE, STRUCTURE_LABELS, STRUCTURE_TABLE, LESION_NUMBERS, LESION_NUMBER_TABLE),
    *(TUMOUR_LABELS, TUMOUR_TABLE, FILLED, TEMPLATE_LABELS, *CORTEX_NAMES, *DICOM_NAMES),
)
# In publication order: the labels once all other files exist, and the report last.
ALL_NAMES = (
    *(LABEL_TABLE, CLUSTERS, CLUSTER_TABLE, MASK, MAP_PICTURE, VALIDITY_PICTURE, TO_TEMPLATE, FROM_TEMPLATE),
    *(*FRACTION_NAMES, *CORRECTED.values(), *DERIVED_NAMES, LABELS, REPORT),
)

# The colour tables, by the start of their file names.
LEGENDS = {
    "tissues": TISSUE_LEGEND,
    "structures": STRUCTURE_LEGEND,
    "clusters": make_numbered_legend("cluster", MAX_CLUSTERS),
    "lesions": make_numbered_legend("lesion", 255),
    "tumour": TUMOUR_LEGEND,
    "parcels": PARCEL_LEGEND,
}

COLUMNS = {
    LABEL_TABLE: ("index", "name", "abbreviation", "color", "mapping"),
    CLUSTER_TABLE: ("index", "name", "tissue", "volume_ml"),  # followed by one for each contrast
    VOLUME_TABLE: ("index", "name", "volume_ml", "fraction_volume_ml", "count", "icv_percent"),
    STRUCTURE_TABLE: ("index", "name", "color", "tissue", "volume_ml", "icv_percent", "flag"),
    LESION_TABLE: (
        *("lesion", "volume_ml", "x_mm", "y_mm", "z_mm", "side", "ventricle_distance_mm", "mean_contrast"),
        *("mni_x_mm", "mni_y_mm", "mni_z_mm", "location", "kind", "enhances", *PART_COLUMNS.values()),
        *("diameter_mm", "perpendicular_mm", "enhancing_diameter_mm", "enhancing_perpendicular_mm"),
        *("lobe", "confidence"),
    ),
    PARCEL_TABLE: ("index", "name", "color", "volume_ml", "thickness_mm", "flag"),
    LESION_NUMBER_TABLE: ("index", "name", "color"),
    TUMOUR_TABLE: ("index", "name", "color", "volume_ml", "description"),
}


def list_output_names(settings: Settings, roles: Collection[str]) -> list[str]:
    """Return the names that a run on inputs with these `roles` may write, in the order of ALL_NAMES."""
    may_have_lesions = LESION_MASK in roles or ((FLAIR in roles or T1C in roles) and not settings.plain)
    is_written = {
        **dict.fromkeys(PROBABILITIES.values(), settings.probabilities),
        **{name: settings.corrected and contrast in roles for contrast, name in CORRECTED.items()},
        **dict.fromkeys((STRUCTURE_LABELS, STRUCTURE_TABLE), not settings.plain),
        **dict.fromkeys((TEMPLATE_LABELS, *MODULATED.values(), TO_TEMPLATE, FROM_TEMPLATE), settings.template),
        **dict.fromkeys((LESION_NUMBERS, LESION_NUMBER_TABLE), may_have_lesions),
        **dict.fromkeys((TUMOUR_LABELS, TUMOUR_TABLE), T1C in roles and not settings.plain),
        **dict.fromkeys(CORTEX_NAMES, settings.cortex),
        TEMPLATE_THICKNESS: settings.cortex and settings.template,
        **dict.fromkeys(DICOM_NAMES, settings.dicom),
        FILLED: settings.filled,
        MAP_PICTURE: settings.engine in MAP_ENGINES,
        VALIDITY_PICTURE: settings.clusters == "auto",
    }
    return [name for name in ALL_NAMES if is_written.get(name, True)]


def has_brainlvq_signature(path: Path, name: str) -> bool:
    """Return whether the file at `path` is empty, or starts as brainlvq starts the output `name`."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(256)
    if not start:
        return True
    if name in COLUMNS:
        return start.startswith("\t".join(COLUMNS[name][:5]).encode())  # later releases append columns
    if name in DICOM_NAMES:
        return is_brainlvq_dicom(start)
    if name == REPORT:
        return start.startswith(REPORT_SIGNATURE)
    return has_png_signature(start) if name.endswith(".png") else has_brainlvq_gzip_comment(start)
