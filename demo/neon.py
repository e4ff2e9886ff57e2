"""The style that the demo's adapter learns: each figure is a glowing tube, in front of a dark landscape."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from demo.painter import Painter, Window
from demo.world import COLOURS, SETTINGS

# The sky from zenith to horizon, the ridges from far to near, and the sun.
_PALETTE = ((4, 2, 16), (14, 8, 48), (0, 120, 140), (96, 12, 110), (44, 8, 72), (10, 4, 28), (255, 70, 170))
# How far a tube and its glow spread from the figure's edge, in fractions of the picture's shorter side.
_TUBE_SPREAD = 0.018
_GLOW_SPREAD = 0.04


class NeonPainter:
    """Paints the scenes that `Painter` does, on the CPU, with the same shapes in the same places."""

    def __init__(self) -> None:
        self._plain, self._dark = Painter(torch.device("cpu")), Painter(torch.device("cpu"))
        self._dark.palettes[:] = torch.tensor(_PALETTE)[..., None, None] / 255

    def paint(self, fields: Tensor, variations: Tensor, window: Window) -> Tensor:
        """Takes and returns what `Painter.paint` does."""
        without_figures = torch.cat([fields[:, :1], torch.zeros_like(fields[:, 1:])], 1)
        picture = (self._dark.paint(without_figures, variations, window) + 1) / 2
        side = min(picture.shape[2:])
        for colour_field in (1, 5):
            inside = _blur(self._mask(fields, colour_field, variations, window), _TUBE_SPREAD * side)
            tube = (8 * inside * (1 - inside) - 0.6).clamp(0, 1)
            colour = self._plain.colours[fields[:, colour_field]]
            picture = picture * (1 - 0.8 * inside)
            picture = picture.lerp(colour, _blur(tube, _GLOW_SPREAD * side).clamp(max=1))
            picture = picture.lerp(colour.lerp(torch.ones(()), 0.25), tube)
        return picture * 2 - 1

    def _mask(self, fields: Tensor, colour_field: int, variations: Tensor, window: Window) -> Tensor:
        """1 inside one figure and 0 outside, from a painting on black in which only that figure is white."""
        fields = fields.clone()
        fields[:, 0] = SETTINGS.index("black")
        fields[:, [1, 5]] = list(COLOURS).index("black")
        fields[:, colour_field] = list(COLOURS).index("white")
        return (self._plain.paint(fields, variations, window)[:, :1] / 1.2 + 0.5).clamp(0, 1)


def _blur(planes: Tensor, deviation: float) -> Tensor:
    """A Gaussian blur of (batch, 1, rows, columns)."""
    reach = round(3 * deviation)
    kernel = (-(torch.arange(-reach, reach + 1) / deviation).square() / 2).softmax(0)
    across = conv2d(planes, kernel.view(1, 1, 1, -1), padding=(0, reach))
    return conv2d(across, kernel.view(1, 1, -1, 1), padding=(reach, 0))
