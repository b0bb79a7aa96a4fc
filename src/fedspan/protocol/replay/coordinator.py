"""A coordinator whose requests a site can check.

Each request names the one whose replies it follows, so a site finds its place even after the
coordinator has resumed or tried again. It also holds the states that the fit has settled on since
then. A site goes on from those very bytes, so that rounding does not build up over the rounds.
"""

from collections.abc import Collection, Mapping

from fedspan.core.engine import Census
from fedspan.core.sitedata import Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Arrays, Json
from fedspan.protocol.envelope import digest
from fedspan.protocol.exchange import BySite
from fedspan.protocol.secure.coordinator import SecureCoordinator
from fedspan.protocol.transport import Message

#: The arrays of a request's states are called "/NUMBER/NAME".
STATE = "/"


class CheckedCoordinator(SecureCoordinator):
    """A secure coordinator that tells the sites where each request stands in its fit."""

    def open(self, source: Source) -> Census:
        #: The digest of the last request that was answered, and the states since.
        self._after: str | None = None
        self._states: Arrays = {}
        return super().open(source)

    def settled(self, state: Arrays) -> Arrays:
        number = len(states_in(self._states))
        self._states |= {f"{STATE}{number}/{name}": array.copy() for name, array in state.items()}
        return state

    def commit(self) -> None:
        super().commit()
        self._place = self._after, dict(self._states)

    def save(self, store: ArrayStore) -> Json:
        after, states = self._place
        return super().save(store) | {"after": after, "files": [store.write("states", states)]}

    def restore(self, store: ArrayStore, saved: Json) -> None:
        self._after, self._states = saved["after"], store.read(saved["files"][0])
        super().restore(store, saved)

    def _request(
        self, sites: Collection[str], kind: str, details: Mapping[str, Json], arrays: Arrays
    ) -> Message:
        place = {"after": self._after}
        return super()._request(sites, kind, {**details, **place}, arrays | self._states)

    def _ask(self, requests: BySite, when: str, tolerant: bool = False) -> BySite:
        replies = super()._ask(requests, when, tolerant)
        self._after, self._states = digest(next(iter(requests.values()))), {}
        return replies


def states_in(arrays: Arrays) -> dict[str, Arrays]:
    """The states among a request's arrays, by number."""
    states: dict[str, Arrays] = {}
    for key in sorted(key for key in arrays if key.startswith(STATE)):
        number, _, name = key.removeprefix(STATE).partition("/")
        states.setdefault(number, {})[name] = arrays[key]
    return states


def without_states(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.startswith(STATE)}
