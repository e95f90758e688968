"""The picture of the cortical parcels and the thickness, on shaded views of each hemisphere."""

import numpy as np
from PIL import Image, ImageDraw

from brainlvq.io.plotting.overlay import load_font
from brainlvq.parcels import PARCELS

_PANEL_PIXELS = 340
_MARGIN_PIXELS = 30
_THICKNESS_RANGE_MM = (1.0, 5.0)
_VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])
_GREY = (175, 175, 175)
_VIEWS = (("left", "lateral"), ("left", "medial"), ("right", "medial"), ("right", "lateral"))


def draw_cortex(
    parcels: np.ndarray, thickness: np.ndarray, affine: np.ndarray, sides_known: bool = True
) -> Image.Image:
    """Draw the lateral and medial view of each hemisphere: a row of parcels, and a row of thickness in mm.

    The arrays share one grid, with axes ordered as a Volume's. Cortex without a thickness is grey.
    """
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    size_mm = (spacing * parcels.shape)[1:]
    width, height = np.maximum(np.rint(size_mm * _PANEL_PIXELS / size_mm.max()), 1).astype(int).tolist()
    step_x, step_y = _PANEL_PIXELS + _MARGIN_PIXELS, height + _MARGIN_PIXELS
    canvas = Image.new("RGB", (len(_VIEWS) * step_x + _MARGIN_PIXELS, 2 * step_y + 3 * _MARGIN_PIXELS))
    draw = ImageDraw.Draw(canvas)
    palette = np.zeros((max(PARCELS) + 1, 3))
    palette[list(PARCELS)] = [parcel.colour for parcel in PARCELS.values()]
    hemispheres = {"left": (parcels > 0) & (parcels < 2000), "right": parcels > 2000}
    for column, (side, aspect) in enumerate(_VIEWS):
        is_seen_from_left = (side == "left") == (aspect == "lateral")
        indices, shading = _render_depth(hemispheres[side], spacing, is_seen_from_left)
        labels, values = (np.take_along_axis(volume, indices[None], 0)[0] for volume in (parcels, thickness))
        left = _MARGIN_PIXELS + column * step_x
        for row, colours in enumerate((palette[labels], _map_thickness(values))):
            pixels = (colours * shading[..., None]).swapaxes(0, 1)[::-1, :: -1 if is_seen_from_left else 1]
            panel = Image.fromarray(pixels.astype(np.uint8)).resize((width, height), Image.Resampling.BILINEAR)
            canvas.paste(panel, (left, _MARGIN_PIXELS + row * step_y))
        title = f"{side.capitalize()}{'' if sides_known else '?'}, {aspect}"
        draw.text((left + width / 2, _MARGIN_PIXELS / 2), title, _GREY, load_font(16), "mm")

    top = 2 * step_y + _MARGIN_PIXELS
    bar = np.tile(_map_thickness(np.linspace(*_THICKNESS_RANGE_MM, _PANEL_PIXELS)), (16, 1, 1))
    canvas.paste(Image.fromarray(bar.astype(np.uint8)), (_MARGIN_PIXELS, top))
    for fraction in np.linspace(0, 1, 5):
        text = f"{np.interp(fraction, (0, 1), _THICKNESS_RANGE_MM):g} mm"
        draw.text((_MARGIN_PIXELS + fraction * _PANEL_PIXELS, top + 30), text, _GREY, load_font(14), "mm")
    notice = "Above: DKT parcels in FreeSurfer's colours. Below: cortical thickness, grey where n/a. For research only."
    draw.text((step_x + 2 * _MARGIN_PIXELS, top + 8), notice, _GREY, load_font(14), "lm")
    return canvas


def _render_depth(mask: np.ndarray, spacing: np.ndarray, is_seen_from_left: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the x index of the first voxel of `mask` on each line of sight, and its brightness from 0 to 1."""
    ordered = mask if is_seen_from_left else mask[::-1]
    depths = ordered.argmax(axis=0)
    padded = np.pad(depths * spacing[0], 1, mode="edge")
    slopes = (padded[2:, 1:-1] - padded[:-2, 1:-1]) / spacing[1], (padded[1:-1, 2:] - padded[1:-1, :-2]) / spacing[2]
    shading = ordered.any(axis=0) * (0.3 + 0.7 / np.sqrt(1 + (slopes[0] ** 2 + slopes[1] ** 2) / 8))
    return depths if is_seen_from_left else len(mask) - 1 - depths, shading


def _map_thickness(thickness_mm: np.ndarray) -> np.ndarray:
    stops = np.linspace(*_THICKNESS_RANGE_MM, len(_VIRIDIS))
    colours = np.stack([np.interp(thickness_mm, stops, channel) for channel in _VIRIDIS.T], axis=-1)
    return np.where(thickness_mm[..., None] > 0, colours, _GREY)
