"""Typed results: a model's part of a run record, as a dataclass."""

from dataclasses import MISSING, Field, dataclass, fields
from types import UnionType
from typing import TYPE_CHECKING, Any, Protocol, Self, get_args, get_type_hints, runtime_checkable

from fedspan.core.errors import RunFolderError
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Arrays, Json

if TYPE_CHECKING:
    from fedspan.report.readers.gate import Gate


@runtime_checkable
class _Convertible(Protocol):
    def to_json(self) -> Json: ...

    @classmethod
    def from_json(cls, stored: Json) -> Self: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """The base of a model's stored result, which is a frozen, keyword-only dataclass.

    A field of type `Array` lives in `record.shared` and any other in `record.facts`, under its own
    name or its `metadata["key"]`. A type with `to_json` and `from_json`, such as `Schema`, is
    converted. A field at its default is not stored, so a new one opens older runs too.

    Example:
        `Trained(*FittedPCA(...).stored(), result)` writes, and `FittedPCA.of(record)` reads.
    """

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        values = {}
        for field, key, kind in _layout(cls):
            store = record.shared if kind is Array else record.facts
            if key in store:
                value = store[key]
                convert = value is not None and isinstance(kind, _Convertible)
                values[field.name] = kind.from_json(value) if convert else value
            elif _default(field) is MISSING:
                raise RunFolderError(f"this {record.kind} run is damaged: it has no {key!r}")
        return cls(**values)

    def published(self, gate: "Gate") -> Self:
        """The result as the readers of a study get it, if it is its estimator's `_fit_type`."""
        return self

    def stored(self) -> tuple[dict[str, Json], Arrays]:
        """The record's `facts` and `shared`."""
        facts: dict[str, Json] = {}
        shared: Arrays = {}
        for field, key, kind in _layout(type(self)):
            value, default = getattr(self, field.name), _default(field)
            if type(value) is type(default) and value == default:
                continue
            if kind is Array:
                shared[key] = value
            else:
                facts[key] = value.to_json() if isinstance(value, _Convertible) else value
        return facts, shared


def _layout(kind: type[Fitted]) -> list[tuple[Field[Any], str, Any]]:
    """Each field, the key under which it is stored, and its type without `| None`."""
    hints = get_type_hints(kind)
    return [(f, f.metadata.get("key", f.name), _required(hints[f.name])) for f in fields(kind)]


def _required(hint: Any) -> Any:
    optional = isinstance(hint, UnionType) or type(None) in get_args(hint)
    hint = get_args(hint)[0] if optional else hint
    return Array if hint == Array else hint


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
