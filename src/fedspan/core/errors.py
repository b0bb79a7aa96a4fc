"""Errors whose one-line message is meant for the user."""

import sys
import warnings
from collections.abc import Sequence


def listed(names: Sequence[object], most: int = 8) -> str:
    """Names for a message: quoted, and cut short if they are many or long."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(str(name)[:60]) for name in names[:most]) + more


def installing(extra: str) -> str:
    """How to add an extra. pip keeps the fedspan that it finds there, wherever that came from."""
    return f'in the environment {sys.prefix}, run python -m pip install "fedspan[{extra}]"'


class FedspanError(Exception):
    """A failure with a known cause. The command prints it without a traceback.

    Examples:
        >>> try:
        ...     fedspan.load("no-such-run")
        ... except fedspan.FedspanError as error:
        ...     print(error)
        no-such-run does not exist
    """

    @property
    def public(self) -> str:
        """The message as it may leave a site."""
        return str(self)


class DataError(FedspanError, ValueError):
    """The data cannot be used as it is.

    A cell's content goes in `value`, never in the message, so that it stays at its site.
    """

    def __init__(self, message: str, value: object = None) -> None:
        super().__init__(message, value)
        self.message = message
        self.value = value

    def __str__(self) -> str:
        if self.value is None:
            return self.message
        return f"{self.message} (found {str(self.value)[:60]!r})"

    @property
    def public(self) -> str:
        return self.message


class SettingError(FedspanError, ValueError):
    """A setting is outside what the method accepts."""


class RunFolderError(FedspanError):
    """A run folder or checkpoint cannot be read, written or resumed."""


class NonFiniteError(FedspanError, ArithmeticError):
    """An update held NaN or infinity."""


class SiteError(FedspanError):
    """A site or a worker failed, refused or stayed silent. The run can be resumed."""


class Refusal(SiteError):
    """A site's refusal to answer. The `detail` is for its own operator, and never leaves."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message, detail)
        self.message = message
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.message} ({self.detail})" if self.detail else self.message

    @property
    def public(self) -> str:
        return self.message


class FedspanWarning(UserWarning):
    """Something the user should know about a result that was still produced.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", fedspan.FedspanWarning)  # stop at the first
    """


def warn(message: str) -> None:
    """Issue a `FedspanWarning`."""
    warnings.warn(message, FedspanWarning, stacklevel=2)
