"""change.png: the two visits side by side, with their difference, at the largest changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from brainlvq.io.plotting.legends import Legend
from brainlvq.io.plotting.overlay import load_font
from brainlvq.io.plotting.slices import PLANE_NAMES, Plane

_PANEL_PIXELS = 400  # the longest side of the head
_MARGIN, _CAPTION_HEIGHT, _TITLE_HEIGHT, _LINE_HEIGHT = 24, 30, 34, 26
_MIN_WIDTH = 1000
_WHITE, _GREY = (255, 255, 255), (175, 175, 175)


@dataclass(frozen=True)
class ChangeView:
    """One slice, as arrays on the grid of its plane. NaN is drawn black."""

    plane: Plane
    earlier: np.ndarray
    later: np.ndarray
    difference: np.ndarray  # black at -1 and white at 1
    kinds: np.ndarray
    caption: str


def render_change(
    views: Sequence[ChangeView],
    contrast: str,
    window: tuple[float, float],
    legend: Legend,
    lines: Sequence[str],
    sides_known: bool,
) -> Image.Image:
    """Render a row for each of `views`, followed by the `legend` of the outlines and `lines` of text."""
    scale = _PANEL_PIXELS / views[0].plane.size_mm.max()
    rows = [_render_panels(view, window, legend, scale) for view in views]
    width, height = max(rows[0][0].width + 2 * _MARGIN, _MIN_WIDTH // 3), rows[0][0].height + _CAPTION_HEIGHT
    footer_top = _TITLE_HEIGHT + height * len(rows) + _LINE_HEIGHT
    canvas = Image.new("RGB", (3 * width, footer_top + _LINE_HEIGHT * (len(lines) + bool(legend))))
    draw = ImageDraw.Draw(canvas)
    for column, title in enumerate((f"Earlier {contrast}", f"Later {contrast}", "Later minus earlier")):
        draw.text(((column + 0.5) * width, _TITLE_HEIGHT * 0.6), title, _WHITE, load_font(18), "mm")
    for number, (view, panels) in enumerate(zip(views, rows, strict=True)):
        top = _TITLE_HEIGHT + number * height
        position = f"{PLANE_NAMES[view.plane.axis]}, {'xyz'[view.plane.axis]} = {round(view.plane.position_mm)} mm"
        draw.text((_MARGIN, top + _CAPTION_HEIGHT / 2), f"{view.caption} ({position})", _GREY, load_font(15), "lm")
        for column, panel in enumerate(panels):
            left = column * width + (width - panel.width) // 2
            canvas.paste(panel, (left, top + _CAPTION_HEIGHT))
            for letter, x in zip(view.plane.side_letters, (left - 10, left + panel.width + 10), strict=True):
                draw.text((x, top + height / 2), letter if sides_known else f"{letter}?", _WHITE, load_font(16), "mm")
    _draw_footer(draw, footer_top, legend, lines, canvas.width)
    return canvas


def _render_panels(view: ChangeView, window: tuple[float, float], legend: Legend, scale: float) -> list[Image.Image]:
    images = ((view.earlier, window), (view.later, window), (view.difference, (-1.0, 1.0)))
    panels = [view.plane.draw_anatomy(image, limits, scale).convert("RGB") for image, limits in images]
    for kind, entry in legend.items():
        outline = view.plane.draw_outline(view.kinds, kind, scale)
        for panel in panels[:2]:
            panel.paste(entry.colour, mask=outline)
    return panels


def _draw_footer(draw: ImageDraw.ImageDraw, top: int, legend: Legend, lines: Sequence[str], width: int) -> None:
    for index, entry in enumerate(legend.values()):
        left = _MARGIN + index * (width - 2 * _MARGIN) // len(legend)
        draw.ellipse((left, top - 8, left + 16, top + 8), outline=entry.colour, width=3)
        draw.text((left + 24, top), entry.name, _WHITE, load_font(16), "lm")
    for number, line in enumerate(lines, bool(legend)):
        draw.text((_MARGIN, top + number * _LINE_HEIGHT), line, _WHITE, load_font(16), "lm")
