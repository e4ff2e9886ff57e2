"""What the demo model can draw: the attributes of a scene, and the combinations kept out of training."""

import itertools
import random
from dataclasses import dataclass

Rgb = tuple[int, int, int]

COLOURS: dict[str, Rgb] = {
    "red": (230, 35, 40),
    "orange": (255, 135, 15),
    "yellow": (255, 220, 30),
    "green": (30, 190, 65),
    "blue": (30, 85, 240),
    "purple": (150, 50, 220),
    "pink": (255, 110, 195),
    "white": (252, 252, 252),
    "black": (14, 14, 18),
}
SHAPES = ("circle", "square", "triangle", "diamond", "star", "heart")
# Centres as (x, y), in fractions of the width and height.
PLACES = {
    "top left": (0.23, 0.23),
    "top": (0.5, 0.23),
    "top right": (0.77, 0.23),
    "left": (0.23, 0.5),
    "centre": (0.5, 0.5),
    "right": (0.77, 0.5),
    "bottom left": (0.23, 0.77),
    "bottom": (0.5, 0.77),
    "bottom right": (0.77, 0.77),
}
# Radii in fractions of the shorter side.
SIZES = {"small": 0.105, "medium": 0.155, "big": 0.2}
LANDSCAPES = ("sunset", "night", "hills", "sea", "desert", "mountains")
SETTINGS = (*LANDSCAPES, "white", "grey", "black")


@dataclass(frozen=True)
class Figure:
    """One coloured shape."""

    colour: str
    shape: str
    place: str
    size: str = "medium"


@dataclass(frozen=True)
class Scene:
    """A setting with up to two figures in front of it."""

    setting: str
    figures: tuple[Figure, ...] = ()


def _held_out() -> tuple[Figure, ...]:
    # White and black are also backgrounds, so finding them would prove nothing.
    hues = [colour for colour in COLOURS if colour not in SETTINGS]
    figures = [Figure(*names) for names in itertools.product(hues, SHAPES, PLACES)]
    # Only `random()` is promised to give the same sequence in every Python version.
    rng = random.Random(0)
    return tuple(sorted(figures, key=lambda _: rng.random())[:50])


# No training scene has one of these (colour, shape, place) combinations, at any size or in any setting.
HELD_OUT = _held_out()
_HELD_OUT_SET = frozenset(HELD_OUT)


def is_held_out(figure: Figure) -> bool:
    """Whether training must never see `figure`."""
    return Figure(figure.colour, figure.shape, figure.place) in _HELD_OUT_SET
