"""What a user says about how a file is written. What they leave open is told from the file."""

from dataclasses import dataclass

from fedspan.core.errors import SettingError
from fedspan.data.dates import DateFormat

_NAMES = {"comma": ",", "point": ".", "semicolon": ";", "space": " ", "tab": "\t", "\\t": "\t"}


@dataclass(frozen=True)
class Dialect:
    """The reading options of `Sites`, checked."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if not isinstance(value, str | None):
                raise SettingError(f"{name} must be text, not {value!r}")
            if value is not None and name in ("separator", "decimal"):
                object.__setattr__(self, name, _NAMES.get(value.lower(), value))
        if self.separator is not None and (
            len(self.separator) != 1 or not self.separator.isascii() or self.separator in '"\r\n\0'
        ):
            raise SettingError(
                f"the separator must be one character, tab or space, not {self.separator!r}"
            )
        if self.decimal not in (None, ".", ","):
            raise SettingError(f"the decimal mark must be point or comma, not {self.decimal!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise SettingError(
                f"the encoding must have a name such as utf-8 or cp1250, not {self.encoding!r}"
            ) from None
        if self.date_format is not None:
            DateFormat.of(self.date_format)
