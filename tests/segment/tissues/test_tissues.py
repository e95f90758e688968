"""The stages from atlas to fractions, against the simulated studies' known truth."""

from operator import attrgetter

import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from phantoms import analyze_study, compute_dice, get_scan_keywords, get_voxels, make_image, make_phantom
from scipy import ndimage
from skfuzzy import cmeans

from brainlvq import FitError, InputError, SegmentationResult, segment_volume
from brainlvq.io.images.features import FeatureScaler
from brainlvq.names import ENGINES
from brainlvq.segment.tissues.clustering import train_engine
from brainlvq.segment.tissues.competition import Competition
from brainlvq.workflows.analysis import StudyAnalysis

TRUTH = get_voxels(make_phantom()["truth"])
AFFINE = make_phantom()["truth"].affine
BRAIN = TRUTH > 0


def compute_tissue_dice(result, truth=TRUTH):
    labels = np.minimum(
        get_voxels((SegmentationResult(result) if isinstance(result, StudyAnalysis) else result).labels), 3
    )
    return np.array([compute_dice(labels == tissue, truth == tissue) for tissue in (1, 2, 3)])


def transform_scans(change, affine=AFFINE, names=("T1", "T2", "FLAIR")):
    return {name.lower(): make_image(change(get_voxels(make_phantom()[name])), affine) for name in names}


@pytest.fixture(scope="module")
def default():
    return segment_volume(**get_scan_keywords(make_phantom()))


def test_the_stages_beat_the_papers_steps_on_noisy_shaded_scans():
    shading = np.linspace(0.6, 1.4, TRUTH.shape[1])[:, None]
    noisy = make_phantom(noise=8)
    scans = {name.lower(): make_image(get_voxels(noisy[name]) * shading, AFFINE) for name in ("T1", "T2")}
    full, plain = (compute_tissue_dice(segment_volume(**scans, plain=plain)) for plain in (False, True))
    assert full[1:].min() > 0.85
    assert (full[1:] > plain[1:] + 0.03).all()


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_every_engine_is_close_to_the_default(default, engine):
    result = analyze_study(**get_scan_keywords(make_phantom()), engine=engine)
    assert np.abs(compute_tissue_dice(result) - compute_tissue_dice(default))[1:].max() < 0.02
    assert len(result.segmentation.clusters.prototypes) == 16


def test_the_prototypes_define_the_tissues(default, monkeypatch):
    def train_too_bright(*arguments, **keywords):
        trained = train_engine(*arguments, **keywords)
        centres = trained.estimator.cluster_centers_
        centres[:, 0] *= np.where(centres[:, 0] > 1, 2, 1)
        return trained

    monkeypatch.setattr("brainlvq.segment.tissues.codebook.train_engine", train_too_bright)
    assert abs(segment_volume(t1=make_phantom()["T1"]).volumes_ml["WM"] / default.volumes_ml["WM"] - 1) > 0.2


def test_a_known_bias_field_is_taken_out(default):
    x, y, z = (np.indices(TRUTH.shape).T / TRUTH.shape - 0.5).T
    gain = np.exp(0.5 * x + 0.4 * np.exp(-((y - 0.3) ** 2 + z**2) / 0.08))
    result = segment_volume(**transform_scans(lambda data: data * gain))
    before, after = (
        image[TRUTH == 3]
        for image in (get_voxels(make_phantom()["T1"]) * gain, get_voxels(result.corrected_image("T1")))
    )
    assert after.std() / after.mean() < 0.5 * before.std() / before.mean()
    assert (compute_tissue_dice(result) > compute_tissue_dice(default) - 0.02).all()


def test_fractions_sum_to_one_and_give_the_true_volumes():
    fine = get_voxels(make_phantom(block=(1, 1, 1))["truth"])
    result = analyze_study(**get_scan_keywords(make_phantom(block=(1, 1, 4))))
    fractions = result.segmentation.fractions
    np.testing.assert_allclose(fractions.sum(axis=0), 1, atol=1e-4)
    assert fractions.min() >= 0
    for label, name in ((2, "GM"), (3, "WM")):
        true_ml = (fine == label).sum() * 1.5**3 / 1000
        assert result.report["fraction_volumes_ml"][name] == pytest.approx(true_ml, rel=0.06)


@pytest.mark.parametrize("angles", [(0, 0, 0.6), (0.4, 0.2, -0.3)])
def test_a_tilted_head(default, angles):
    result = segment_volume(**transform_scans(np.asarray, from_matvec(euler2mat(*angles)) @ AFFINE))
    assert result.report["quality"]["atlas_fit"] > default.report["quality"]["atlas_fit"] - 0.02
    assert result.warnings == []


def test_permuted_header_axes_are_overruled_and_reported(default):
    result = segment_volume(**transform_scans(lambda data: data.transpose(1, 2, 0)))
    assert (compute_tissue_dice(result, TRUTH.transpose(1, 2, 0)) > compute_tissue_dice(default) - 0.01).all()
    assert any("header" in warning for warning in result.warnings)


def test_reversed_header_axes_are_rejected():
    with pytest.raises(InputError, match="reversed"):
        segment_volume(**transform_scans(lambda data: data[:, ::-1, ::-1]))


@pytest.mark.parametrize("part", [np.s_[:, :, 22:], np.s_[:, :, :34]])
def test_a_scan_that_misses_the_base_or_the_top(part):
    result = segment_volume(**get_scan_keywords({name: image.slicer[part] for name, image in make_phantom().items()}))
    assert result.report["atlas"]
    assert compute_tissue_dice(result, TRUTH[part])[1:].min() > 0.85


@pytest.mark.parametrize(("voxel_mm", "noise"), [(1, 0), (3, 4)])
@pytest.mark.parametrize("plain", [False, True])
def test_drawn_shells_are_named_from_contrast(voxel_mm, noise, plain):
    shape = np.array([50, 60, 44])
    radius = np.linalg.norm((np.indices(shape).T - (shape - 1) / 2) / (shape / 2 - 2), axis=-1).T
    truth = np.digitize(-radius, [-1, -0.9, -0.65])
    rng, affine = np.random.default_rng(0), np.diag([voxel_mm] * 3 + [1.0])
    scans = {
        role: make_image(np.float32(levels)[truth] + rng.normal(0, noise, shape) * (truth > 0), affine)
        for role, levels in {"t1": [0, 30, 80, 120], "t2": [0, 200, 100, 70]}.items()
    }
    assert compute_tissue_dice(segment_volume(**scans, plain=plain), truth).min() > 0.95


def test_a_collapsed_fit_is_a_failure(monkeypatch):
    monkeypatch.setattr(Competition, "compute_fractions", lambda _, values, *rest: np.eye(3)[:, [1] * values.shape[1]])
    with pytest.raises(FitError, match="of the brain"):
        segment_volume(t1=make_phantom()["T1"])


def test_plain_fcm_is_scikit_fuzzys_partition():
    result = segment_volume(**get_scan_keywords(make_phantom()), plain=True, engine="fcm", clusters=3)
    intensities = np.array([get_voxels(image)[BRAIN] for image in get_scan_keywords(make_phantom()).values()])
    features = FeatureScaler.fit_robust(intensities).transform(intensities)
    centres, memberships, *_ = cmeans(features.T.astype(float), 3, 2.0, error=1e-4, maxiter=300, seed=0)
    by_t1 = np.argsort(np.argsort(centres[:, 0]))
    assert np.mean(by_t1[memberships.argmax(axis=0)] + 1 == get_voxels(result.labels)[BRAIN]) > 0.997


def test_a_tumour_has_prototypes_of_its_own():
    segmentation = analyze_study(**get_scan_keywords(make_phantom("tumour"))).segmentation
    assert np.count_nonzero(segmentation.clusters.tissues == 4) >= 2
    assert (np.diff(segmentation.clusters.tissues) >= 0).all()


def test_labels_do_not_depend_on_the_thread_count(monkeypatch):
    results = []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(analyze_study(**get_scan_keywords(make_phantom("ms", block=(1, 1, 1)))).segmentation)
    for name in ("labels", "clusters.image", "fractions"):
        np.testing.assert_array_equal(*map(attrgetter(name), results))


@pytest.mark.parametrize(("kind", "clusters"), [("healthy", 3), ("tumour", 3), ("tumour", 7), ("ms", "auto")])
def test_few_clusters_still_name_the_three_tissues(kind, clusters):
    study = make_phantom(kind)
    result = analyze_study(**get_scan_keywords(study), clusters=clusters)
    assert {1, 2, 3} <= set(result.segmentation.clusters.tissues)
    assert compute_tissue_dice(result, np.minimum(get_voxels(study["truth"]), 3))[1:].min() > 0.88


def test_the_seed_hardly_matters(default):
    result = segment_volume(**get_scan_keywords(make_phantom()), seed=5)
    for tissue in ("GM", "WM"):
        assert result.volumes_ml[tissue] == pytest.approx(default.volumes_ml[tissue], rel=0.005)


@pytest.mark.parametrize("names", [["T2"], ["FLAIR"], ["T2", "FLAIR"], ["T1", "T2", "FLAIR"]])
def test_any_contrasts_give_the_volumes_of_the_t1(names):
    result, from_t1 = (
        segment_volume(**transform_scans(np.asarray, names=names)),
        segment_volume(t1=make_phantom()["T1"]),
    )
    for tissue in ("GM", "WM"):
        assert result.volumes_ml[tissue] == pytest.approx(
            from_t1.volumes_ml[tissue], rel=0.05 if "T1" in names else 0.1
        )


def test_the_atlas_has_more_say_in_a_noisier_scan(default):
    assert segment_volume(t1=make_phantom(noise=20)["T1"]).report["atlas_share"] > 5 * default.report["atlas_share"]


def test_very_large_ventricles_are_csf(default):
    fluid = ndimage.distance_transform_edt(~np.isin(get_voxels(default.structures), (4, 43)), 3) < 14
    t1 = get_voxels(make_phantom()["T1"])
    widened = np.where(fluid, np.percentile(t1[TRUTH == 1], 20), t1).astype(np.float32)
    result = segment_volume(t1=make_image(widened, AFFINE))
    assert fluid.sum() * 0.027 > 200
    assert np.mean(get_voxels(result.labels)[fluid] == 1) > 0.95
    assert np.isin(get_voxels(result.structures)[fluid], (4, 5, 14, 43, 44)).mean() > 0.8


@pytest.mark.parametrize("csf_signal", [94, 115])
def test_pd_with_any_csf_signal_keeps_brain_volume_of_t1(csf_signal):
    signal = ndimage.gaussian_filter(np.array([0.0, csf_signal, 100, 85])[TRUTH], 0.6)
    pd = make_image(((signal + np.random.default_rng(0).normal(0, 2, TRUTH.shape)) * BRAIN).astype(np.float32), AFFINE)
    alone, together = (segment_volume(t1=make_phantom()["T1"], **scans).volumes_ml for scans in ({}, {"pd": pd}))
    assert together["GM"] + together["WM"] == pytest.approx(alone["GM"] + alone["WM"], rel=0.04)
