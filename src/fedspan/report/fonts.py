"""Finding fonts for labels in any script, among those that are installed."""

import unicodedata
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

#: It comes with Matplotlib, and has the Latin, Greek, Cyrillic, Hebrew and Arabic scripts.
USUAL = "DejaVu Sans"
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "IDEOGRAPHIC", "FULLWIDTH")


def families_for(text: str) -> tuple[list[str], str]:
    """The fonts that between them show a text, and the characters that none has."""
    usual = FT2Font(font_manager.findfont(USUAL))
    lacking = {char for char in text if char.isprintable() and not usual.get_char_index(ord(char))}
    families = [USUAL]
    for path in _installed() if lacking else ():
        # A font may be damaged, or hold only pictures.
        with suppress(RuntimeError, OSError):
            font = FT2Font(path)
            if found := {char for char in lacking if font.get_char_index(ord(char))}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                lacking -= found
        if not lacking:
            break
    return families, "".join(sorted(lacking))


def missing_font_warning(characters: str) -> str:
    scripts = {unicodedata.name(char, "Symbols").split()[0] for char in characters}
    fonts = {"CJK" if script.startswith(_EAST_ASIAN) else script.title() for script in scripts}
    return (
        f"no installed font has {characters[:12]!r}, which figures show as boxes: install a font "
        f"such as {' and '.join(f'Noto Sans {font}' for font in sorted(fonts))}, and write the "
        "report again"
    )


@cache
def _installed() -> list[str]:
    """Upright fonts first. Matplotlib's own list misses any installed since it was made."""
    own = Path(mpl.get_data_path(), "fonts", "ttf", "STIXGeneral.ttf")
    # A last resort has a box for every character.
    paths = [path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower()]
    paths.sort(key=lambda path: ("Regular" not in path, "Sans" not in path, len(path), path))
    return [*paths, str(own)]
