"""Segment a case with a peer tool: peers.py NAME CASE_DIRECTORY OUTPUT_FILE.

Each peer runs as a separate process, so that it can be timed whole and use another Python environment.
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np


def run_atropos(scans, brain_mask, affine):
    """Run N4, then Atropos from three k-means classes with an MRF of 0.2 and five iterations."""
    import ants

    def convert_to_ants(array):
        return ants.from_numpy(array.astype(np.float32), spacing=tuple(nib.affines.voxel_sizes(affine)))

    ants_mask = convert_to_ants(brain_mask)
    # Without clipping, a few bright voxels take one of the three classes.
    inputs = [
        ants.n4_bias_field_correction(
            convert_to_ants(scan.clip(max=np.percentile(scan[brain_mask], 99.5))), mask=ants_mask
        )
        for scan in scans
    ]
    result = ants.atropos(
        a=inputs[0] if len(inputs) == 1 else inputs, x=ants_mask, i="kmeans[3]", m="[0.2,1x1x1]", c="[5,0]"
    )
    return result["segmentation"].numpy()


def run_atropos_priors(scans, brain_mask, affine):
    """Run N4 on the T1, then Atropos with ICBM152's tissue maps, registered by SyN, as priors of weight 0.25."""
    import ants
    from nilearn import datasets

    def convert_to_ants(image):
        return ants.from_nibabel_nifti(nib.Nifti1Image(image.get_fdata(dtype=np.float32), image.affine))

    t1 = convert_to_ants(
        nib.Nifti1Image(scans[0].clip(0, np.percentile(scans[0][brain_mask], 99.5)) * brain_mask, affine)
    )
    ants_mask = t1.new_image_like(brain_mask.astype(np.float32))
    t1 = ants.n4_bias_field_correction(t1, mask=ants_mask)
    registration = ants.registration(
        t1, convert_to_ants(datasets.load_mni152_template(resolution=1)), "SyN", random_seed=1
    )
    maps = [
        ants.apply_transforms(t1, convert_to_ants(load(resolution=1)), registration["fwdtransforms"]).numpy()
        for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    ]
    priors = [t1.new_image_like(probability.clip(0.02, 1)) for probability in (1 - sum(maps), *maps)]
    result = ants.atropos(a=t1, x=ants_mask, i=priors, m="[0.2,1x1x1]", c="[5,0]", priorweight=0.25)
    return result["segmentation"].numpy()


def run_files_only(scans, brain_mask, affine):
    """Threshold the first scan. This is the lower bound for a Python program that reads scans and writes labels."""
    return brain_mask.astype(np.uint8) + (brain_mask & (scans[0] > scans[0][brain_mask].mean()))


def run_dipy(scans, brain_mask, affine):
    """Run DIPY's hidden Markov random field on the first scan, with beta 0.1 and ten iterations."""
    from dipy.segment.tissue import TissueClassifierHMRF

    _, labels, _ = TissueClassifierHMRF(verbose=False).classify(np.where(brain_mask, scans[0], 0), 3, 0.1, max_iter=10)
    return labels


def run_skfuzzy(scans, brain_mask, affine):
    """Run fuzzy c-means with three clusters on all voxels, each scan divided by its standard deviation."""
    from skfuzzy import cmeans

    rows = np.array([scan[brain_mask] for scan in scans])
    _, memberships, *_ = cmeans(rows / rows.std(axis=1, keepdims=True), 3, 2.0, error=0.01, maxiter=50, seed=0)
    labels = np.zeros(brain_mask.shape)
    labels[brain_mask] = memberships.argmax(axis=0) + 1
    return labels


PEERS = {
    peer.__name__.removeprefix("run_").replace("_", "-"): peer
    for peer in (run_atropos, run_atropos_priors, run_files_only, run_dipy, run_skfuzzy)
}


def main(name, case, output_path):
    images_by_name = {path.name.removesuffix(".nii.gz"): nib.load(path) for path in Path(case).glob("*.nii.gz")}
    images = [images_by_name[contrast] for contrast in ("T1", "T2", "FLAIR") if contrast in images_by_name]
    scans = [image.get_fdata(dtype=np.float32).squeeze() for image in images]
    brain_mask = np.asarray(images_by_name["mask"].dataobj) > 0 if "mask" in images_by_name else scans[0] != 0
    labels = PEERS[name](scans, brain_mask, images[0].affine)
    nib.Nifti1Image(labels.astype(np.uint8), images[0].affine).to_filename(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
