"""The names of sites and analyses, which are also those of folders and files on every system."""

import re
import unicodedata

from fedspan.core.errors import SettingError

MAX_LETTERS = 100
#: In UTF-8. A file's name has at most 255 bytes, and a key's adds a suffix.
MAX_BYTES = 240
#: Parts of words that are no letters: the joiners of Persian and Indic scripts, the middle dots of
#: Catalan and Japanese, an apostrophe, Tibetan's tsheg, and Hebrew's geresh, gershayim and maqaf.
_WITHIN_WORDS = "\u200c\u200d\u00b7\u30fb\u2019\u0f0b\u05f3\u05f4\u05be"
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)


def check_name(name: object, owner: str) -> None:
    """Refuse a name that could not also be that of a folder or of a key's file."""
    if not isinstance(name, str) or len(name) > MAX_LETTERS or not _is_words(name):
        raise SettingError(
            f"{owner} name is text of up to {MAX_LETTERS} letters, digits, spaces, dots and "
            f"hyphens, not {name!r}"
        )
    if len(name.encode()) > MAX_BYTES:
        raise SettingError(f"{owner} name is too long to be a folder's: shorten {name!r}")


def check_not_device(name: str) -> None:
    if _WINDOWS_DEVICE.fullmatch(name):
        raise SettingError(
            f"Windows keeps the name {name!r} for a device, and could not make a folder of that "
            "name: choose another"
        )


def composed(name: str) -> str:
    """One spelling of a name. Most keyboards write ü as one character, and macOS may write two."""
    return unicodedata.normalize("NFC", name)


def as_folder(name: str) -> str:
    """What is the same for any two names that some drive would take for one folder's."""
    return re.sub("[\u200c\u200d]", "", composed(composed(name).upper().casefold()))


def _is_words(name: str) -> bool:
    # Many scripts write vowels as marks on a letter, and \w matches no mark.
    letters = "".join(
        "_" if unicodedata.category(c).startswith("M") or c in _WITHIN_WORDS else c for c in name
    )
    return bool(re.match(r"\w", name) and re.fullmatch(r"[\w .-]*\w", letters))
