"""Writes random training prompts, each with a scene that it describes.

A prompt may leave things out. The colour and the landscape are then random; the shape is a circle; one figure stands in
the centre and two stand left and right. Words outside the vocabulary mean nothing, so any text gives a landscape.
"""

import random
from dataclasses import dataclass

from demo.world import COLOURS, LANDSCAPES, PLACES, SETTINGS, SHAPES, SIZES, Figure, Scene, is_held_out


def _options(text: str) -> list[str]:
    return text.split("|")


# The first wording of each entry is the most frequent.
WORDS = {
    "red": "red|crimson|scarlet",
    "orange": "orange",
    "yellow": "yellow|golden|gold",
    "green": "green|emerald",
    "blue": "blue|azure",
    "purple": "purple|violet",
    "pink": "pink|magenta",
    "white": "white",
    "black": "black",
    "circle": "circle|ball|disc|dot|sphere|balloon",
    "square": "square|box|cube|block|rectangle",
    "triangle": "triangle|pyramid",
    "diamond": "diamond|rhombus|kite",
    "star": "star",
    "heart": "heart",
    "small": "small|little|tiny",
    "big": "big|large|huge",
}
PLACE_WORDS = {
    "left": "on the left|to the left|at the left|on the left side|left",
    "right": "on the right|to the right|at the right|on the right side|right",
    "top": "at the top|on top|on the top|in the top center|up high|top",
    "bottom": "at the bottom|on the bottom|in the bottom center|down low|bottom",
    "centre": "in the centre|in the center|in the middle|at the center|at the centre|centered|center",
}
CORNER_WORDS = "in the {}|at the {}|on the {}|in the {} corner|{}"
SETTING_WORDS = {
    "sunset": "at sunset|at dusk|at sunrise|at dawn|in the evening|against a sunset sky|sunset|a sunset",
    "night": "at night|in the night sky|under the moon|at midnight|by moonlight|night|a moonlit night|the moon",
    "hills": "over the hills|over green hills|in a meadow|in a field|on the grass|in a forest|hills|rolling hills",
    "sea": "over the sea|by the sea|at sea|over the ocean|on the beach|on a lake|above the waves|the sea|the ocean",
    "desert": "in the desert|over the desert|over sand dunes|on the sand|desert|a desert|dunes",
    "mountains": "in the mountains|over the mountains|over snowy mountains|in the snow|in winter|mountains|a mountain",
    "white": "on a white background|on white|against a white background|white background",
    "grey": "on a grey background|on a gray background|on grey|on gray|on a plain background|grey background",
    "black": "on a black background|on black|on a dark background|black background",
}
CHINESE = {
    **dict(zip(COLOURS, _options("红色|橙色|黄色|绿色|蓝色|紫色|粉色|白色|黑色"), strict=True)),
    **dict(zip(SHAPES, _options("圆形|正方形|三角形|菱形|星星|爱心"), strict=True)),
    **dict(zip(PLACES, _options("左上角|上方|右上角|左边|中间|右边|左下角|下方|右下角"), strict=True)),
    **dict(zip(SIZES, ("小", "", "大"), strict=True)),
}
CHINESE_SETTINGS = dict(
    zip(SETTINGS, _options("日落|夜晚|山丘|大海|沙漠|雪山|白色背景|灰色背景|黑色背景"), strict=True)
)
OPENINGS = _options("a picture of|a photo of|an image of|a painting of|an illustration of|draw|please draw|there is")
FILLER = _options(
    "a|an|the|of|with|and|in|on|at|by|is|very|beautiful|pretty|simple|bright|shiny|cute|calm|soft|detailed|minimal|"
    "cinematic|realistic|high quality|4k|masterpiece|style|art|light|landscape|scene|view|sky|floating|cat|dog|fox|"
    "bird|horse|astronaut|robot|woman|man|portrait|city|street|house|castle|car|tree|flower|cup|coffee|table|hello|"
    "world|test|riding|sitting|wearing|old|young|一只猫|美丽的|风景|一个女孩"
)
# Latin, Cyrillic, kana, Han and emoji between them use nearly every byte of UTF-8.
SCRIPTS = ((0x21, 0x7E), (0xC0, 0x17F), (0x410, 0x44F), (0x3041, 0x30FF), (0x4E00, 0x9FA5), (0x1F300, 0x1F64F))
LETTERS = "eeeeettttaaaaoooiiinnnssshhrrrddllccuummwffggyppbvkjxqz"


@dataclass(frozen=True)
class _Stated:
    """Which attributes of a figure the prompt names."""

    colour: bool
    shape: bool
    place: bool


class PromptWriter:
    """A seeded source of (prompt, scene) pairs, none of which shows a held-out figure."""

    def __init__(self, seed: int, *, nonsense: bool = True) -> None:
        """`nonsense` mixes made-up words and foreign scripts into the filler."""
        self.rng = random.Random(seed)
        self.nonsense = nonsense

    def write(self, extra_words: int = 0) -> tuple[str, Scene]:
        """One prompt, lengthened by `extra_words` meaningless words, and its scene."""
        rng = self.rng
        count = rng.choices((0, 1, 2), (0.16, 0.62, 0.22))[0]
        stated_setting = self._chance(0.75 if count else 0.5)
        setting = rng.choice(SETTINGS if stated_setting and self._chance(0.5) else LANDSCAPES)
        figures, stated = self._figures(count)
        scene = Scene(setting, figures)
        if self._chance(0.07):
            text = self._chinese(scene, stated, stated_setting=stated_setting)
        else:
            text = self._english(scene, stated, stated_setting=stated_setting)
        if not text and self._chance(0.7):
            extra_words += rng.randint(1, 7)
        before = rng.randint(0, extra_words) if self._chance(0.5) else 0
        parts = (self._filler(before), text, self._filler(extra_words - before))
        return self._restyle(rng.choice((" ", ", ")).join(filter(None, parts))), scene

    def _chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _pick(self, wordings: str) -> str:
        options = _options(wordings)
        return options[0] if self._chance(0.45) else self.rng.choice(options)

    def _figures(self, count: int) -> tuple[tuple[Figure, ...], list[_Stated]]:
        rng = self.rng
        while True:
            placed = self._chance(0.85)
            places = rng.sample(list(PLACES), count) if placed else [[], ["centre"], ["left", "right"]][count]
            stated = [_Stated(self._chance(0.94), self._chance(0.97), placed) for _ in places]
            figures = tuple(
                Figure(
                    rng.choice(list(COLOURS)),
                    rng.choice(SHAPES) if says.shape else "circle",
                    place,
                    rng.choices(list(SIZES), (1, 6, 1))[0],
                )
                for place, says in zip(places, stated, strict=True)
            )
            if not any(map(is_held_out, figures)):
                return figures, stated

    def _english(self, scene: Scene, stated: list[_Stated], *, stated_setting: bool) -> str:
        place_first = self._chance(0.12)
        phrases = [
            self._figure_phrase(figure, says, place_first=place_first)
            for figure, says in zip(scene.figures, stated, strict=True)
        ]
        text = self._pick(" and |, |, and | with ").join(phrases)
        if stated_setting:
            setting = self._pick(SETTING_WORDS[scene.setting])
            if not text:
                text = setting if self._chance(0.5) else f"{self._filler(self.rng.randint(1, 4))} {setting}"
            elif self._chance(0.8):
                text += self._pick(" |, ") + setting
            else:
                text = setting + self._pick(", | with |: | ") + text
        if text and self._chance(0.15):
            text = f"{self.rng.choice(OPENINGS)} {text}"
        if text and self._chance(0.15):
            text += self._pick(", | ") + self._filler(self.rng.randint(1, 3))
        return text

    def _figure_phrase(self, figure: Figure, says: _Stated, *, place_first: bool) -> str:
        words = [
            self._pick(WORDS[figure.size]) if figure.size != "medium" else "",
            self._filler(1) if self._chance(0.06) else "",
            self._pick(WORDS[figure.colour]) if says.colour else "",
            self._pick(WORDS[figure.shape] if says.shape else "shape|thing|object"),
        ]
        phrase = " ".join(filter(None, words))
        phrase = self._pick(("an " if phrase[0] in "aeiou" else "a ") + "|a |the |one ||") + phrase
        if not says.place:
            return phrase
        place = self._place_phrase(figure.place)
        if place_first:
            return place + self._pick(", | | is ") + phrase
        return phrase + (f" {self._filler(1)} " if self._chance(0.05) else self._pick(" | | |, ")) + place

    def _place_phrase(self, place: str) -> str:
        if place in PLACE_WORDS:
            return self._pick(PLACE_WORDS[place])
        if self._chance(0.25):
            place = place.replace("top", "upper").replace("bottom", "lower")
        return self._pick(CORNER_WORDS).format(place.replace(" ", self._pick(" | |-")))

    def _chinese(self, scene: Scene, stated: list[_Stated], *, stated_setting: bool) -> str:
        phrases = []
        for figure, says in zip(scene.figures, stated, strict=True):
            colour = CHINESE[figure.colour] + self._pick("的|") if says.colour else ""
            noun = (
                self._pick("一个|") + CHINESE[figure.size] + colour + (CHINESE[figure.shape] if says.shape else "图形")
            )
            template = self._pick("{place}有{noun}|{noun}在{place}|{place}的{noun}") if says.place else "{noun}"
            phrases.append(template.format(place=CHINESE[figure.place], noun=noun))
        if stated_setting:
            phrases.insert(
                self.rng.choice((0, len(phrases))), CHINESE_SETTINGS[scene.setting] + self._pick("|时|上|中")
            )
        return self._pick("\N{FULLWIDTH COMMA}|、| |").join(phrases)

    def _filler(self, words: int) -> str:
        return " ".join(self._filler_word() for _ in range(words))

    def _filler_word(self) -> str:
        rng = self.rng
        if not self.nonsense or self._chance(0.55):
            return rng.choice(FILLER)
        if self._chance(0.8):
            return "".join(rng.choices(LETTERS, k=rng.randint(2, 8)))
        first, last = rng.choice(SCRIPTS)
        return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 4)))

    def _restyle(self, text: str) -> str:
        style = self.rng.choices((str, str.capitalize, str.title, str.upper), (82, 15, 2, 1))[0]
        return style(text) + (self._pick(".|!") if text and self._chance(0.15) else "")
