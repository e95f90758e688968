"""Write the Methods paragraphs from what the studies' reports record."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from brainlvq.io.writers.report import get_section
from brainlvq.io.writers.study_files import FILLED, PARCEL_LABELS, TEMPLATE, TEMPLATE_LABELS, TUMOUR_LABELS
from brainlvq.names import CONTRASTS, FLAIR, LESION_MASK, MAP_ENGINES, T1, T1C

_MAX_NAMED_STUDIES = 5
_ENGINES = {
    "owlvq": "ordered weighted learning vector quantization (Karayiannis, 2000)",
    "owcluster": "ordered weighted clustering (Karayiannis, 2000)",
    "fcm": "fuzzy c-means",
    "fkcn": "a fuzzy Kohonen clustering network (Tsao et al., 1994)",
    "fmig": "a fuzzy multilevel interior growing self-organising map (FMIG; Tlili et al., 2015)",
    "migsom": "a multilevel interior growing self-organising map (MIGSOM; see Tlili et al., 2015)",
    "gsom": "a growing self-organising map (GSOM; Alahakoon et al., 2000)",
}
_MASK_SOURCES = {
    "given": "was supplied",
    "stripped input": "was taken from scans that were already skull-stripped",
    "stripped again": "was made by stripping loosely stripped scans again",
    "extracted": "was extracted automatically",
}
_OUTPUTS = {"tumour": TUMOUR_LABELS, "cortex": PARCEL_LABELS, "filling": FILLED, "template": TEMPLATE_LABELS}
_INCOMPLETE_STATUSES = {
    "failed": "could not be segmented",
    "unfinished": "had not finished",
    "partial": "covered only part of the brain, so that volumes are of that part",
}


@dataclass(frozen=True)
class _Wording:
    """The sentence for each stage of one release. It is empty for a stage that the release lacks."""

    atlas: str
    bias: str
    labelling: str
    lesions: str
    artefacts: str = ""
    extraction: str = ""
    enhancing_masses: str = ""
    structures: str = ""
    location: str = ""
    tumour: str = ""
    icv: str = ""
    estimated_icv: str = ""
    cortex: str = ""
    filling: str = ""
    template: str = ""
    volume_change: str = ""
    lesion_change: str = ""


_WORDING_0_1 = _Wording(
    atlas="The ICBM152 2009a atlas (Fonov et al., 2011) was registered to the brain, affinely and then deformably",
    bias="A smooth bias field was estimated against the tissue priors",
    labelling="The prototypes were pooled into a reference intensity "
    "for each tissue, and each voxel took the tissue of its largest partial-volume fraction, estimated from its "
    "intensities, its neighbours and the prior",
    lesions="Lesions were found by thresholds on the FLAIR signal, relative to that of normal white matter",
)
_WORDING_0_2 = replace(
    _WORDING_0_1,
    atlas="The ICBM152 2009 atlas (Fonov et al., 2011) with the CerebrA regions (Manera et al., 2020) was registered "
    "to the brain, affinely and then deformably",
    labelling="The prototypes were assigned to anatomical classes by "
    "the prior, and each voxel was labelled by competition among them under that prior",
    lesions="Lesions were found on FLAIR as outliers against the normal signal of each structure, and outlined by the "
    "clusters' memberships",
    structures="Subcortical structures, ventricles and lobes were labelled by each voxel's winning class and the "
    "registered atlas's regions",
    location="Each was classed by contact as infratentorial, periventricular, juxtacortical or deep",
    tumour="Any mass was divided by its signal, with the post-contrast T1, into enhancing tissue, non-enhancing or "
    "necrotic core, and oedema",
    icv="Intracranial volume was estimated by fitting the atlas to the inner table of the skull",
    filling="A copy of the T1 had its lesions filled with white matter signal",
    template=f"Labels and Jacobian-modulated tissue fractions were resampled to {TEMPLATE} space",
    volume_change="Percent change of brain and ventricle volume was measured from the displacement of their "
    "boundaries, less the apparent change of the skull where the scans showed it",
    lesion_change="Lesion change was outlined by memberships in prototypes of the paired FLAIR signal",
)
_CURRENT_WORDING = replace(
    _WORDING_0_2,
    artefacts="Bright end slices or MP2RAGE background noise were attenuated",
    extraction="The cranial cavity was found by a whole-head mixture model, fitted by EM under a deformable atlas",
    atlas="An atlas derived from ICBM152 2009 (Fonov et al., 2011), CerebrA (Manera et al., 2020) and 20 whole-head "
    "label maps (Billot et al., 2023) was registered to the brain, affinely and then deformably",
    labelling="The same algorithm trained prototypes for each anatomical class. Partial-volume fractions were "
    "estimated by competition among these under the prior, and each voxel took the tissue of its largest fraction; "
    "dura and vessels inside the mask count as cerebrospinal fluid",
    lesions="Lesions were detected at the local maxima of FLAIR by competition between the prototypes of plaques, "
    "normal tissue, ventricular lining and flow, under a population lesion prior (from Lesjak et al., 2018), and "
    "masses by competition under a Markov random field",
    enhancing_masses="Without FLAIR, only enhancing masses were looked for, on the post-contrast T1",
    location="Each was classed by direct contact as infratentorial, periventricular, juxtacortical or deep, after "
    "MAGNIMS (Filippi et al., 2019)",
    tumour=f"{_WORDING_0_2.tumour}, and its enhancing diameters were measured after RANO (Wen et al., 2010)",
    icv="Intracranial volume is that of the cranial cavity",
    volume_change="Volume change was the Jacobian determinant plus the residual displacement of each region's "
    "boundary, corrected for a cubic distortion field fitted to the skull where the scans showed it",
    lesion_change="Lesion changes were detected by a matched-filter z statistic over the differences of all shared "
    "contrasts, and outlined by memberships in the engine's prototypes of the paired FLAIR intensities",
    estimated_icv="Where the cranial cavity was not segmented, intracranial volume was estimated from the atlas's "
    "affine transform",
    cortex="The cortex was divided into the 62 parcels of the Desikan-Killiany-Tourville protocol (Klein and "
    "Tourville, 2012) by warping the CerebrA atlas and regularising its labels along the white surface. Thickness is "
    "each parcel's median line integral of the grey matter fraction along the normals of that surface",
)


def _get_wording(version: str) -> _Wording:
    """Return the wording of the release that wrote a report, since a batch may hold results of several."""
    return {"0.1.0": _WORDING_0_1, "0.2.0": _WORDING_0_2}.get(version, _CURRENT_WORDING)


@dataclass(frozen=True)
class StudyMethod:
    """The facts of one study's report.json that the Methods paragraph states."""

    name: str
    version: str
    settings: Mapping[str, Any]
    contrasts: Sequence[str]
    tissue_contrasts: Sequence[str]
    mask_source: str
    is_bias_corrected: Sequence[bool]  # for each scan whose bias field the report records
    cluster_count: int
    sweep_range: Sequence[int]  # the cluster counts that clusters="auto" chose among
    steps: frozenset[str]  # the optional steps that ran; most are field names of _Wording

    @classmethod
    def from_report(cls, name: str, report: Mapping[str, Any], is_edited: bool) -> Self:
        """Extract the facts from `report`. Lesions that were only drawn by hand do not count as searched for."""
        contrasts = [role for role in report["inputs"] if role in CONTRASTS]
        pre_contrast = [role for role in contrasts if role != T1C or T1 not in contrasts]
        has_lesions = (get_section(report, "automatic") or report)["lesion_count"] is not None
        is_searched = has_lesions and LESION_MASK not in report["inputs"]
        has_atlas, sweep = bool(report.get("atlas")), get_section(report, "sweep")
        steps = {
            "motion": any(any(motion.values()) for motion in get_section(report, "motion").values()),
            "atlas": has_atlas,
            "structures": has_atlas,
            "artefacts": report.get("artefacts"),
            "extraction": report.get("mask") in ("extracted", "stripped again"),
            "lesions": is_searched and FLAIR in contrasts,
            "enhancing_masses": is_searched and FLAIR not in contrasts,
            "lesion_mask": LESION_MASK in report["inputs"],
            "location": has_lesions and has_atlas,
            **{step: any(path.endswith(suffix) for path in report["outputs"]) for step, suffix in _OUTPUTS.items()},
            "icv": report.get("icv_ml") is not None and not report.get("icv_estimated"),
            "estimated_icv": report.get("icv_estimated"),
            "edit": is_edited,
        }
        return cls(
            name=name,
            version=report["version"],
            settings=report["settings"],
            contrasts=contrasts,
            tissue_contrasts=report.get("tissue_contrasts", pre_contrast),
            mask_source=_MASK_SOURCES.get(report.get("mask", ""), "was found automatically"),
            is_bias_corrected=[gains != [1, 1] for gains in get_section(report, "bias_field").values()],
            cluster_count=report["engine"]["clusters"],
            sweep_range=[count for count in sweep.get("candidates", ()) if count >= sweep.get("fewest", 0)],
            steps=frozenset(step for step, has_run in steps.items() if has_run),
        )


def describe_methods(
    methods: Sequence[StudyMethod], statuses: Sequence[str], pair_reports: Sequence[Mapping[str, Any]] = ()
) -> list[str]:
    """Return a paragraph for each combination of release and settings, then the incomplete studies and the pairs.

    `statuses` has an entry for every study of the batch, and `methods` for those with results.
    """
    groups = defaultdict(list)
    for method in methods:
        groups[method.version, json.dumps(method.settings, sort_keys=True)].append(method)
    paragraphs = [
        _describe_group(group, lists_names=len(groups) > 1 and len(group) <= _MAX_NAMED_STUDIES)
        for group in sorted(groups.values(), key=len, reverse=True)
    ]
    paragraphs.append(_join_sentences([_describe_statuses(statuses), *_describe_pairs(pair_reports)]))
    paragraphs = list(filter(None, paragraphs))
    return [" ".join(paragraphs)] if len(groups) == 1 else paragraphs


def _describe_group(methods: list[StudyMethod], lists_names: bool) -> str:
    version, settings = methods[0].version, methods[0].settings
    wording, step_counts = _get_wording(version), Counter(step for method in methods for step in method.steps)

    def describe_step(step: str, sentence: str = "") -> str:
        return _add_count(sentence or getattr(wording, step), step_counts[step], len(methods))

    names = f" ({_join_list([method.name for method in methods])})" if lists_names else ""
    contrasts = _join_with_counts(" + ".join(method.tissue_contrasts) for method in methods)
    sentences = [
        f"{_format_study_count(len(methods))}{names} {'was' if len(methods) == 1 else 'were'} segmented into "
        f"cerebrospinal fluid, grey matter and white matter with brainlvq {version}, from {contrasts}",
        describe_step("artefacts"),
        _describe_alignment(methods, step_counts["motion"]),
        f"The brain mask {_join_with_counts(method.mask_source for method in methods)}",
        describe_step("extraction"),
    ]
    if settings["plain"]:
        sentences += [
            "The tissues were labelled without an atlas, bias correction or smoothing",
            _describe_clustering(methods),
            "Each voxel took the tissue of its cluster, which was identified by its contrast",
        ]
    else:
        without_atlas = len(methods) - step_counts["atlas"]
        no_atlas = f"In {_format_study_count(without_atlas)} no atlas could be used, so the prior came from the scans"
        sentences += [
            describe_step("atlas"),
            no_atlas if without_atlas else "",
            _describe_bias(methods, wording),
            "Noise was reduced by edge-preserving diffusion",
            _describe_clustering(methods),
            wording.labelling,
            *map(describe_step, ("structures", "cortex", "template")),
        ]
    if step_counts.keys() & {"lesions", "enhancing_masses", "lesion_mask"}:
        sensitivity = settings["lesion_sensitivity"]
        option = f", with the option lesion_sensitivity set to {sensitivity:g} (the default is 1; higher finds more)"
        sentences += [
            describe_step("lesions", wording.lesions + (option if sensitivity != 1 else "")),
            describe_step("enhancing_masses"),
            describe_step("lesion_mask", "Lesions were taken from a supplied mask"),
            "Lesion voxels that share a face, an edge or a corner were counted as one lesion",
            *map(describe_step, ("location", "tumour", "filling")),
        ]
    else:
        sentences.append("Lesions were not looked for")
    sentences += ["Volumes are voxel counts times the voxel volume", *map(describe_step, ("icv", "estimated_icv"))]
    if edit_count := step_counts["edit"]:
        sentences.append(f"The labels of {_format_study_count(edit_count)} were then edited by hand and remeasured")
    return _join_sentences(sentences)


def _describe_alignment(methods: list[StudyMethod], motion_count: int) -> str:
    if all(len(method.contrasts) == 1 for method in methods):
        return ""
    motion = (
        f", and head motion between scans was corrected by rigid registration in {_format_study_count(motion_count)}"
    )
    return f"Each study's scans were analysed on the grid of the first of them{motion if motion_count else ''}"


def _describe_bias(methods: list[StudyMethod], wording: _Wording) -> str:
    is_corrected = [flag for method in methods for flag in method.is_bias_corrected]
    scans = "the scan" if len(is_corrected) == 1 else f"each of the {len(is_corrected)} scans"
    estimation = f"{wording.bias} for {scans} used for the tissues"
    if all(is_corrected):
        return f"{estimation}, and removed"
    if any(is_corrected):
        return f"{estimation}, and removed from the {sum(is_corrected)} in which it exceeded normal tissue variation"
    return f"{estimation}; none exceeded normal tissue variation, so none was removed"


def _describe_clustering(methods: list[StudyMethod]) -> str:
    settings = methods[0].settings
    weights = settings["weights"]
    options = [
        settings["m"] is not None and f"m = {settings['m']:g}",
        isinstance(weights, str) and f"{weights} weights",
        isinstance(weights, list) and f"weights {', '.join(f'{weight:g}' for weight in weights)}",
        settings["eliminated"] is not None and f"{settings['eliminated']:.0%} of ranks eliminated",
        f"random seed {settings['seed']}",
    ]
    clusters = f"{_format_range([method.cluster_count for method in methods])} clusters"
    if candidates := [count for method in methods for count in method.sweep_range]:
        clusters += f" (chosen by validity indexes from {_format_range(candidates)})"
    engine = _ENGINES.get(settings["engine"], settings["engine"])
    if settings["engine"] in MAP_ENGINES:
        engine += ", whose nodes were then clustered by fuzzy c-means"
    parameters = "; ".join(option for option in options if option)
    return f"A sample of voxels ({parameters}) was divided into {clusters} by {engine}"


def _describe_statuses(statuses: Sequence[str]) -> str:
    counts = Counter(statuses)
    clauses = [f"{counts[status]} {text}" for status, text in _INCOMPLETE_STATUSES.items() if counts[status]]
    return f"Of {_format_study_count(len(statuses))} in all, {_join_list(clauses)}" if clauses else ""


def _describe_pairs(reports: Sequence[Mapping[str, Any]]) -> list[str]:
    if not reports:
        return []
    sentence_counts = Counter(
        getattr(_get_wording(report["version"]), step)
        for step, key in (("volume_change", "brain_change_percent"), ("lesion_change", "new_count"))
        for report in reports
        if report.get(key) is not None
    )
    pair_count = f"{len(reports)} {'pair' if len(reports) == 1 else 'pairs'}"
    return [
        f"Consecutive visits (n = {pair_count}) were registered in a space halfway between them",
        *(_add_count(sentence, count, len(reports)) for sentence, count in sentence_counts.items()),
    ]


def _add_count(sentence: str, count: int, total: int) -> str:
    """Append `count` to `sentence` unless it equals `total`. Return "" if it is 0."""
    if not (sentence and count):
        return ""
    return sentence if count == total else f"{sentence} (n = {count})"


def _join_with_counts(phrases: Iterable[str]) -> str:
    counts = Counter(phrases)
    return _join_list([_add_count(phrase, count, counts.total()) for phrase, count in counts.most_common()], "or")


def _join_list(items: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else items[0]


def _join_sentences(sentences: Iterable[str]) -> str:
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _format_range(values: Sequence[int]) -> str:
    return f"{min(values)} to {max(values)}" if min(values) < max(values) else str(values[0])


def _format_study_count(count: int) -> str:
    return f"{count} {'study' if count == 1 else 'studies'}"
