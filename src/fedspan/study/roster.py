"""What the coordinator notes of a study's sites from one run to the next, beside its key."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from fedspan.core.storage import naming_damage, write_json
from fedspan.protocol.keys import PublicKeys

_FILE = "sites.json"


@dataclass(frozen=True)
class Roster:
    #: The study's name, which outlasts a new certificate or key.
    study: str | None = None
    #: The sites that were in every run; None before the first.
    always: Sequence[str] | None = None
    #: By site, the version of its data, if it has told of one.
    versions: Mapping[str, int] = field(default_factory=dict)
    #: Whether a site has said that it counted events on a grid of times.
    has_grid: bool = False
    #: By site, the public key with which it first gave a result.
    keys: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / _FILE).exists():
            return cls()
        with naming_damage(path):
            return cls(**json.loads(path.read_bytes()))

    def write(self, folder: Path) -> None:
        write_json(folder / _FILE, asdict(self))

    def late(self, sites: Sequence[str]) -> list[str]:
        """Those whose own sums are the new totals less some earlier ones."""
        return [] if self.always is None else [site for site in sites if site not in self.always]

    def rekeyed(self, keys: Mapping[str, PublicKeys]) -> list[str]:
        return [s for s, own in keys.items() if self.keys.get(s, own.identity) != own.identity]

    def with_results(self, keys: Mapping[str, PublicKeys]) -> Self:
        return replace(
            self, keys={site: own.identity for site, own in keys.items()} | {**self.keys}
        )

    def with_run(self, study: str, sites: Sequence[str]) -> Self:
        always = [site for site in sites if site not in self.late(sites)]
        return replace(self, study=study, always=always)
