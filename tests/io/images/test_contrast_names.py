import pytest

from brainlvq.io.images.contrast_names import (
    is_brain_mask_candidate,
    is_brain_mask_name,
    parse_contrasts,
    parse_unique_contrast,
)

NAMES = {
    "T1": "t1 T1W x_mprage BraTS-GLI-00001-000-t1n sub-01_T1w sub-T2_ses-post_acq-mprage_T1w T1WI 3DT1 T13D "
    "sT1W_3D_TFE sub-01_acq-flair_T1w sub-01_ce-none_T1w "
    "t1_mpr_sag_p2_iso MP-RAGE MEMPRAGE_RMS Sag_IR-FSPGR Ax_T1_FLAIR T1_pre T1_pre_contrast T1_no_gad T1_brain "
    "T1_bias_corrected subj01T1 IXI002-Guys-0828-T1 PD_014_T1 T1_masked t1_fl2d_tra T1_lesion_filled rT1 mp2rage_UNI "
    "sub-01_UNIT1 UNI-DEN sub-01_acq-starVIBE_T1w sub-01_acq-postcontrast_T1w sub-01_part-mag_T1w P1_acq-flair_T1w "
    "T1_SENZA_MDC T1_C- T1_-C T1_Gd(-) T1_ohne_Kontrastmittel T1_vor_KM T1_avant_gado T1_sans_injection T1_post_op "
    "T1_sin_contraste T1_antes_de_contraste T1_sem_contraste T1_zonder_contrast T1_before_contrast T1_bez_kontrastu "
    "T1_senza_mezzo_di_contrasto T1_non-contrast_enhanced T1_kontrastsız T1_без_контраста T1_pré_gado",
    "T1c": "t1ce T1c x-t1c T1-C T1_post T1post T1Gd t1_gd T1+C T1_C+ T1CE T1wCE ceT1 cT1 T1_KM sub-01_ce-gad_T1w "
    "T1_contrast T1_KONTRAST T1_con_MDC T1_avec_injection T1_с_контрастом x-t1c-1 sub-01_ce-seg_T1w sub-01_ce-x_UNIT1",
    "T2": "t2 BraTS_001_t2 x-t2w sub-01_run-1_T2w t2_tse_tra AxT2 T2_to_T1 T2_in_T1_space sub-01_space-T1w_T2w "
    "t2_space_sag P01_reg_T2 T2_post unit1_T2",
    "FLAIR": "flair t2_flair T2-FLAIR T2FLAIR x-t2f dark-fluid t2_tirm_tra_dark-fluid t2_spc_da-fl_sag 3DFLAIR "
    "FLAIR_reg_T1 t2_space_flair rFLAIR T2W_FLAIR 3D_Brain_VIEW_FLAIR_SHC sub-01_rec-T1reg_FLAIR sub-01_ce-gad_FLAIR",
    "PD": "PD sub-01_PDw pd_tse_tra proton_density",
    None: "post sub-01_T1w.seg T1_FLAIR_post t1_mp2rage_T1_Images T1_post_sub "
    "T2star T2starw T2* t2_fl2d_tra_hemo T2_GRE t2_swi_tra T1_seg truth truth_brain "
    "truth_fractions structures localizer t1_localiser AAHead_Scout 3-plane_loc T1map T1rho T1_mask T1w_brainmask "
    "T1_pve_0 c1T1 sub-01_dseg sub-01_part-phase_T1w T1_T2_ratio mp2rage_inv1 dwi t2_stir patient1 visit2 PAT1 T12 "
    "update FLAIR_lesions sub-01_inplaneT2 sub-01_acq-T1w_MTS MNI152_T1_1mm",
}


@pytest.mark.parametrize("contrast", NAMES)
def test_names_give_their_contrast(contrast):
    names = NAMES[contrast].split()
    assert {name: parse_unique_contrast(name) for name in names} == dict.fromkeys(names, contrast)


@pytest.mark.parametrize("name", ["P14_T2_T1", "P14_T1_FLAIR", "pd+t2_tse", "t2_tirm_tra"])
def test_ambiguous_name_has_no_unique_contrast(name):
    assert len(parse_contrasts(name)) == 2
    assert parse_unique_contrast(name) is None


def test_other_masks_are_not_brain_masks():
    others = ["lesion_mask", "lesionmask", "tumorMask", "wm_mask", "head_mask", "seg_mask", "truth_brain", "T1_masked"]
    assert not [name for name in others if is_brain_mask_candidate(name)]
    assert all(map(is_brain_mask_name, ["brainmask", "T1_brain_mask", "sub-01_desc-brain_mask"]))
    assert is_brain_mask_candidate("P1_MASK") and not is_brain_mask_name("P1_MASK")
