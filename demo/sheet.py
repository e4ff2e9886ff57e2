"""Lays captioned pictures out on one contact sheet."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw

_CAPTION_HEIGHT = 28
_CHARACTER_WIDTH = 5


def contact_sheet(pictures: Sequence[tuple[str, Image.Image]], width: int = 2048) -> Image.Image:
    """The (caption, picture) pairs at full size, in rows of at most `width` pixels."""
    width = max(width, *(image.width for _, image in pictures))
    corners = []
    x = y = bottom = 0
    for _, image in pictures:
        if x + image.width > width:
            x, y = 0, bottom
        corners.append((x, y))
        x += image.width
        bottom = max(bottom, y + image.height + _CAPTION_HEIGHT)

    sheet = Image.new("RGB", (width, bottom), "white")
    pen = ImageDraw.Draw(sheet)
    for (caption, image), (x, y) in zip(pictures, corners, strict=True):
        sheet.paste(image, (x, y))
        # Pillow's built-in font has only Latin letters.
        lines = textwrap.wrap(caption.encode("ascii", "replace").decode(), image.width // _CHARACTER_WIDTH)
        pen.multiline_text((x + 2, y + image.height + 1), "\n".join(lines[:2]), fill="black", spacing=1)
    return sheet
