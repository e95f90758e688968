"""Plot the validity indexes against the number of clusters."""

from typing import Any, Protocol

import numpy as np
from PIL import Image

from brainlvq.io.plotting.png import encode_picture

_CURVE_COLOUR, _SELECTED_COLOUR = "#0072B2", "#D55E00"


class Sweep(Protocol):
    """The plotted part of `brainlvq.algorithms.Sweep`."""

    def as_dict(self) -> dict[str, Any]: ...


def draw_validity_curves(sweep: Sweep) -> bytes:
    """Plot each validity index, marking its own optimum and the selected number of clusters.

    Parameters
    ----------
    sweep : Sweep
        The result of `brainlvq.algorithms.sweep_clusters`.

    Returns
    -------
    bytes
        A PNG with six panels.
    """
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    result = sweep.as_dict()
    counts = result["candidates"]
    figure = Figure(figsize=(10, 5.6), dpi=100)
    panels = figure.subplots(2, 3, gridspec_kw={"left": 0.07, "right": 0.98, "top": 0.86, "hspace": 0.4, "wspace": 0.3})
    for panel, name in zip(panels.flat, result["indexes"], strict=True):
        values, optimum = np.array(result["indexes"][name], float), result["choices"][name]
        is_maximised = name in result["highest_is_best"]
        panel.axvline(result["best"], color=_SELECTED_COLOUR, linestyle="--", linewidth=1)
        panel.plot(counts, values, ".-", color=_CURVE_COLOUR)
        panel.plot(optimum, values[counts.index(optimum)], "o", color="black", fillstyle="none", markersize=10)
        panel.set_title(f"{name}: {'highest' if is_maximised else 'lowest'} at {optimum}", size=11, y=1)
        panel.set_xticks(counts[:: 1 + len(counts) // 10])
        panel.spines[["top", "right"]].set_visible(False)
        if np.nanmax(values, initial=0) > 30 * np.nanmin(values, initial=np.inf) > 0:
            panel.set_yscale("log")
    floor = f", as at least {result['fewest']} are needed" if result["fewest"] > counts[0] else ""
    figure.suptitle(f"{result['best']} clusters chosen (dashed line){floor}; a ring marks each index's own best")
    figure.supxlabel("Number of clusters", size=11)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return encode_picture(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
