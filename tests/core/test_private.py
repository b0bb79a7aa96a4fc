from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from fedspan import Reply, connect, site_step
from fedspan.core import private
from fedspan.core.errors import NonFiniteError, SettingError
from fedspan.core.ledger import PrivateLedger
from fedspan.core.private import PrivateState, ragged
from fedspan.core.storage import ArrayStore
from tests.support.toy import toy_data


def state(names, **entries):
    made = PrivateState(names)
    for name, by_site in entries.items():
        sites = np.array([made.index[site] for site in by_site])
        made.write(name, sites, np.array(list(by_site.values())))
    return made


def everyone(held, name, default=-1):
    return held.read(name, np.arange(len(held.names)), np.array(default)).tolist()


def test_unwritten_sites_read_the_default_and_reads_are_copies():
    held = state("abc", head={"b": 5})
    held.read("head", np.array([1]), np.array(0))[:] = 9
    assert everyone(held, "head") == [-1, 5, -1]
    assert everyone(held, "other") == [-1, -1, -1]
    assert list(held.values) == ["head"]


def test_joining_sorts_the_sites_and_later_entries_win():
    joined = PrivateState.join([state("cb", head={"c": 1, "b": 2}), state("cab", head={"c": 3})])
    assert (joined.names, everyone(joined, "head")) == (("a", "b", "c"), [-1, 2, 3])


def test_a_write_of_another_shape_is_refused():
    held = state("ab", head={"a": [1, 2]})
    with pytest.raises(ValueError, match=r"changed shape from \(2,\) to \(1,\)"):
        held.write("head", np.array([1]), np.ones((1, 1)))
    with pytest.raises(ValueError, match="2 entries for 1 sites"):
        held.write("head", np.array([1]), np.ones((2, 2)))


def test_state_that_cannot_fit_is_refused_at_the_first_write(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**9))
    held = PrivateState([str(site) for site in range(1000)])
    with pytest.raises(SettingError, match=r"1,000 sites needs at least 1\.6 GB, .* has 1\.0 GB"):
        held.write("head", np.array([0]), np.zeros((1, 200_000)))
    assert not held.values


def test_ragged_entries_survive_packing_in_shards(monkeypatch):
    monkeypatch.setattr(private, "SHARD_BYTES", 1)
    held, entries = PrivateState("abcd"), [np.ones((n, 2), np.int32) * n for n in (3, 0, 1)]
    held.write("users", np.array([0, 1, 3]), ragged(entries))
    back = PrivateState.join(PrivateState.unpack(held.pack(shard)) for shard in held.shards())
    assert back.written["users"].tolist() == [True, True, False, True]
    for found, entry in zip(back.values["users"][[0, 1, 3]], entries, strict=True):
        np.testing.assert_array_equal(found, entry, strict=True)


@dataclass(frozen=True)
class KeepRagged:
    @site_step
    def keep(self, cohort):
        entries = [np.full(3, np.nan if name == "s2" else 0) for name in cohort.names]
        return Reply(keep={"users": ragged(entries)})


def test_a_non_finite_ragged_entry_names_its_site():
    with connect(toy_data()) as federation, pytest.raises(NonFiniteError, match="site 's2'"):
        federation.ask(KeepRagged().keep)


def test_a_roll_back_undoes_all_since_the_commit(tmp_path):
    ledger = PrivateLedger("ab")
    ledger.keep(np.array([0]), {"head": np.array([1])})
    ledger.commit()
    ledger.keep(np.array([0, 1]), {"head": np.array([2, 3]), "new": np.array([4, 5])})
    ledger.keep(np.array([0]), {"head": np.array([6])})
    assert everyone(ledger.state, "head") == [6, 3]
    ledger.roll_back()
    store, restored = ArrayStore(tmp_path), PrivateLedger("ba")
    restored.restore(0, map(store.read, ledger.save(store)["files"]))
    assert (list(restored.state.values), everyone(restored.state, "head")) == (["head"], [-1, 1])
