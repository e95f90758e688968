"""overlay.png: the labels on the anatomy in three planes."""

from collections.abc import Mapping
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from brainlvq.io.plotting.legends import STRUCTURE_LEGEND, TISSUE_LEGEND, TUMOUR_LEGEND, Legend
from brainlvq.io.plotting.slices import AXIAL, CORONAL, PLANE_NAMES, SAGITTAL, Plane, compute_grey_window
from brainlvq.names import FLAIR, LABEL_NAMES, LESION, T1C

LESION_NOTICE = "Lesion (label 4) means abnormal signal. It is not a diagnosis."
PARTS_NOTICE = "A tumour's parts are signal classes, not histology."
_PANEL_PIXELS = 340  # the longest side of the brain
_SIDE_MARGIN, _TOP_MARGIN, _LEGEND_HEIGHT = 30, 32, 112  # pixels beside each panel, above it, and under them all
_PARTS_LEGEND_HEIGHT = 60
_MIN_WIDTH = 800
_WHITE, _GREY = (255, 255, 255), (175, 175, 175)
_OUTLINE_COLOUR = (255, 128, 16)  # the lesion's colour, lightened to show as a thin line
_OFF_CENTRE_MM = (-10.0, 8.0, 8.0)  # off the midline, and through the ventricles and the deep grey matter


def draw_overlay(
    images: Mapping[str, np.ndarray],
    labels: np.ndarray,
    affine: np.ndarray,
    volumes_ml: Mapping[str, float | None],
    *,
    structures: np.ndarray | None = None,
    tumour: np.ndarray | None = None,
    visible: np.ndarray | None = None,
    sides_known: bool = True,
    remark: str = "",
) -> Image.Image:
    """Draw the first of `images`, the labels and structures on it, lesions on FLAIR and a tumour's parts on T1c.

    The arrays share one grid, with axes ordered as a Volume's. `volumes_ml` is keyed by the names of the labels.
    The images are shown where there are labels, and the first one also where `visible` is true.
    """
    planes = choose_planes(labels, affine)
    scale = _PANEL_PIXELS / max(plane.size_mm.max() for plane in planes)
    reference = next(iter(images))
    anatomy = _draw_anatomy(images[reference], labels, planes, scale, visible)
    pictures = {reference: anatomy, "Labels": _draw_labels(anatomy, labels, planes, scale, TISSUE_LEGEND)}
    if structures is not None:
        pictures["Structures"] = _draw_labels(anatomy, structures, planes, scale, STRUCTURE_LEGEND)
    if FLAIR in images and volumes_ml[LABEL_NAMES[LESION]] is not None:
        pictures["Lesions on FLAIR"] = _draw_lesion_outlines(images[FLAIR], labels, planes, scale)
    parts_ml = {}
    if tumour is not None and tumour.any() and T1C in images:
        enhanced = _draw_anatomy(images[T1C], labels, planes, scale)
        pictures |= {T1C: enhanced} if reference != T1C else {}
        pictures[f"Parts on {T1C}"] = _draw_labels(enhanced, tumour, planes, scale, TUMOUR_LEGEND)
        parts_ml = {
            part: np.count_nonzero(tumour == part) * abs(np.linalg.det(affine)) / 1000 for part in TUMOUR_LEGEND
        }
    rows = [[(title, *pair) for pair in zip(planes, panels, strict=True)] for title, panels in pictures.items()]
    canvas = _arrange_panels([[row[0] for row in rows]] if len(planes) == 1 else rows, sides_known, bool(parts_ml))
    _draw_legend(canvas, volumes_ml, sides_known, remark)
    if parts_ml:
        top = canvas.height - _LEGEND_HEIGHT - _PARTS_LEGEND_HEIGHT + 22
        _draw_keys(canvas, top, TUMOUR_LEGEND, parts_ml)
        ImageDraw.Draw(canvas).text((_SIDE_MARGIN, top + 38), PARTS_NOTICE, _GREY, load_font(14), "lm")
    return canvas


def choose_planes(labels: np.ndarray, affine: np.ndarray) -> list[Plane]:
    """Return for each axis the slice with the most lesion, or without lesions one near the brain's centre."""
    in_lesion = labels == LESION
    lesion = np.unravel_index(np.flatnonzero(in_lesion), labels.shape)
    planes = []
    for axis in (AXIAL, CORONAL, SAGITTAL):
        if min(np.delete(labels.shape, axis)) == 1:
            continue
        if lesion[axis].size:
            index = int(np.bincount(lesion[axis]).argmax())
        else:
            index = _find_central_slice(labels, axis, _OFF_CENTRE_MM[axis] / float(np.linalg.norm(affine[:3, axis])))
        planes.append(Plane(axis, index, labels.shape, affine))
    return planes or [Plane(int(np.argmin(labels.shape)), 0, labels.shape, affine)]


def _find_central_slice(labels: np.ndarray, axis: int, offset: float) -> int:
    areas = np.count_nonzero(np.moveaxis(labels, axis, 0)[:, ::2, ::2], axis=(1, 2))
    large_slices = np.flatnonzero(areas >= 0.7 * areas.max())
    target_index = np.average(np.arange(areas.size), weights=areas + 1) + offset
    return int(large_slices[np.abs(large_slices - target_index).argmin()])


def _draw_anatomy(
    image: np.ndarray, labels: np.ndarray, planes: list[Plane], scale: float, visible: np.ndarray | None = None
) -> list[Image.Image]:
    window = compute_grey_window(image, labels)
    masks = [labels] if visible is None else [labels, visible]
    return [plane.draw_anatomy(image, window, scale, *masks).convert("RGB") for plane in planes]


def _draw_labels(
    anatomy: list[Image.Image], labels: np.ndarray, planes: list[Plane], scale: float, legend: Legend
) -> list[Image.Image]:
    panels = [panel.copy() for panel in anatomy]
    for plane, panel in zip(planes, panels, strict=True):
        colours = plane.draw_labels(labels, scale, legend).convert("RGBA")
        panel.paste(colours, mask=colours)
    return panels


def _draw_lesion_outlines(
    image: np.ndarray, labels: np.ndarray, planes: list[Plane], scale: float
) -> list[Image.Image]:
    panels = _draw_anatomy(image, labels, planes, scale)
    for plane, panel in zip(planes, panels, strict=True):
        panel.paste(_OUTLINE_COLOUR, mask=plane.draw_outline(labels, LESION, scale))
    return panels


def _arrange_panels(
    rows: list[list[tuple[str, Plane, Image.Image]]], sides_known: bool, has_parts: bool
) -> Image.Image:
    widths = [panel.width + 2 * _SIDE_MARGIN for _, _, panel in rows[0]]
    height = max(panel.height for _, _, panel in rows[0]) + _TOP_MARGIN
    canvas = Image.new(
        "RGB", (max(sum(widths), _MIN_WIDTH), height * len(rows) + _LEGEND_HEIGHT + has_parts * _PARTS_LEGEND_HEIGHT)
    )
    for number, row in enumerate(rows):
        left = (canvas.width - sum(widths)) // 2
        for width, (title, plane, panel) in zip(widths, row, strict=True):
            canvas.paste(panel, (left + _SIDE_MARGIN, number * height + (height + _TOP_MARGIN - panel.height) // 2))
            _annotate_panel(canvas, (left, number * height, width, height), title, plane, sides_known)
            left += width
    return canvas


def _annotate_panel(canvas: Image.Image, box: tuple[int, ...], title: str, plane: Plane, sides_known: bool) -> None:
    left, top, width, height = box
    draw = ImageDraw.Draw(canvas)
    position = f"{PLANE_NAMES[plane.axis]}, {'xyz'[plane.axis]} = {round(plane.position_mm)} mm"
    draw.text((left + width / 2, top + _TOP_MARGIN * 0.55), f"{title}, {position}", _GREY, load_font(14), "mm")
    for letter, x in zip(
        plane.side_letters, (left + _SIDE_MARGIN * 0.62, left + width - _SIDE_MARGIN * 0.62), strict=True
    ):
        draw.text(
            (x, top + (height + _TOP_MARGIN) / 2), letter if sides_known else f"{letter}?", _WHITE, load_font(18), "mm"
        )


def _draw_legend(canvas: Image.Image, volumes_ml: Mapping[str, float | None], sides_known: bool, remark: str) -> None:
    draw = ImageDraw.Draw(canvas)
    top = canvas.height - _LEGEND_HEIGHT + 22
    _draw_keys(canvas, top, TISSUE_LEGEND, {label: volumes_ml[name] for label, name in LABEL_NAMES.items()})
    sides = "" if sides_known else " The file does not say which side is left."
    draw.text((_SIDE_MARGIN, top + 46), f"{LESION_NOTICE} For research only.{sides}", _GREY, load_font(14), "lm")
    draw.text((_SIDE_MARGIN, top + 70), remark, _WHITE, load_font(16), "lm")


def _draw_keys(canvas: Image.Image, top: int, legend: Legend, volumes_ml: Mapping[int, float | None]) -> None:
    draw, step = ImageDraw.Draw(canvas), min(880, canvas.width - 2 * _SIDE_MARGIN) // len(legend)
    for index, (label, entry) in enumerate(legend.items()):
        left, volume = _SIDE_MARGIN + index * step, volumes_ml[label]
        draw.rectangle((left, top, left + 18, top + 18), entry.colour)
        volume_text = "n/a" if volume is None else f"{volume:.{2 if volume < 10 else 1}f} mL"
        draw.text((left + 26, top + 9), f"{entry.name}  {volume_text}", _WHITE, load_font(16), "lm")


@cache
def load_font(size: int) -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(size)
