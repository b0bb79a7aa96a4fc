"""What a site keeps on its own disk between requests."""

import hmac
import json
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from fedspan.core.errors import Refusal, RunFolderError, SiteError
from fedspan.core.storage import ArrayStore, append_json, read_json_lines, write_atomically
from fedspan.core.types import Arrays, Json
from fedspan.protocol.envelope import unwrap, wrap
from fedspan.protocol.keys import write_secret
from fedspan.protocol.transport import Message

STATE = "state"
#: Not in `STATE`, which the operator may delete: it is what keeps a mask from being used twice.
ANSWERED = "answered.jsonl"
#: Beside it, the secret from which the noise of differential privacy is drawn.
NOISE_KEY = "noise.key"
#: The runs of one analysis that a site answers before a study ends. Each has its own limit of
#: exchanges, which would mean nothing if runs could be begun afresh without end.
MAX_RUNS = 5


class RunState:
    """`state/RUN/` for one analysis. `VERSION/` in it holds one packed `PrivateState`."""

    def __init__(self, site_folder: Path, run: str, durable: bool = True) -> None:
        self._folder, self._durable = site_folder / STATE / _folder_name(run), durable

    def reserve(self, owner: str) -> None:
        """Keep the run for the first `owner` that uses it, and refuse any other."""
        if not (path := self._folder / "owner").exists():
            self._write(path.name, owner.encode())
        elif path.read_bytes() != owner.encode():
            raise Refusal(
                "it refuses a run that belongs to another analysis, invitation or version of the "
                "sites' data"
            )

    def read(self, version: str) -> Arrays:
        folder = self._folder / _folder_name(version)
        for file in folder.glob("*.safetensors"):
            with suppress(RunFolderError):
                return ArrayStore(folder).read(file.name)
        number = version.partition("-")[0].removeprefix("round")
        raise SiteError(
            f"its private state from round {number} is lost or damaged: restore its folder "
            "and resume, or start the run afresh"
        )

    def write(self, version: str, packed: Arrays) -> None:
        folder = self._folder / _folder_name(version)
        folder.mkdir(parents=True, exist_ok=True)
        store = ArrayStore(folder, self._durable)
        store.prune([store.write("private", packed)])

    def retain(self, versions: Collection[str | None]) -> None:
        """Delete every version of the private state but these."""
        for folder in self._folder.glob("round*"):
            if folder.name not in versions:
                shutil.rmtree(folder)

    def own(self) -> dict[str, Json]:
        """What is for the site's own report: `withheld` values by name, and `notes`."""
        own: dict[str, Json] = {"withheld": {}, "notes": {}}
        with suppress(FileNotFoundError):
            own = json.loads((self._folder / "own.json").read_bytes())
        return own

    def add_own(self, withheld: dict[str, Json], notes: Collection[str]) -> list[str]:
        """Store withheld values and notes, and return those of the notes that are new."""
        own = self.own() if withheld or notes else {}
        new = [note for note in notes if note not in own["notes"]]
        if withheld or new:
            own = {"withheld": own["withheld"] | withheld, "notes": [*own["notes"], *new]}
            self._write("own.json", json.dumps(own).encode())
        return new

    def last_reply(self, request: str) -> Message | None:
        """The stored reply, if it is to the request with this digest."""
        with suppress(FileNotFoundError):
            if (content := (self._folder / "last.reply").read_bytes()).startswith(request.encode()):
                return Message.from_bytes(content[len(request) :])
        return None

    def store_reply(self, request: str, reply: Message) -> None:
        self._write("last.reply", request.encode() + reply.to_bytes())

    def _write(self, name: str, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / name, content, self._durable)


class Heard:
    """`state/heard/`: all sites' verified replies, by the digest of their request."""

    def __init__(self, site_folder: Path, durable: bool = True) -> None:
        self._folder, self._durable = site_folder / STATE / "heard", durable

    def add(self, request: str, replies: Mapping[str, Message]) -> None:
        """Keep the replies. The first ones stand, so that a total cannot be changed later."""
        if not (path := self._folder / _folder_name(request)).exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, wrap(replies).to_bytes(), self._durable)

    def replies(self, request: str) -> dict[str, Message] | None:
        with suppress(FileNotFoundError):
            return unwrap(Message.from_bytes((self._folder / _folder_name(request)).read_bytes()))
        return None


class Answered:
    """Digests of the requests that a site has answered, and of what it masked for each."""

    def __init__(self, site_folder: Path, durable: bool) -> None:
        self._path, self._durable = site_folder / ANSWERED, durable
        #: By analysis and run.
        self._steps: dict[str, dict[str, set[str]]] = defaultdict(dict)
        self._terms: dict[str, str] = {}
        for line in read_json_lines(self._path) if self._path.exists() else ():
            self._remember(line)

    def check_limit(self, analysis: str, run: str, step: str, limit: int) -> None:
        """Refuse a new step beyond the analysis's limit of exchanges, or one run too many."""
        runs = self._steps[analysis]
        if len({*runs, run}) > MAX_RUNS:
            raise Refusal(
                f"it has answered {MAX_RUNS} runs that were never finished: it must join again"
            )
        if step not in runs.get(run, ()) and len(runs.get(run, ())) >= limit:
            raise Refusal(f"it has answered the {limit:,} exchanges that the plan allows")

    def add(self, analysis: str, run: str, step: str, request: str = "", term: str = "") -> None:
        """Record an answer. In a secure study, `request` and `term` are digests of both messages.

        Masks follow from the request, so two different answers to one would show their difference.
        """
        if self._terms.get(request, term) != term:
            raise Refusal(
                "it has answered this request before with other values, and a mask covers only "
                "one: restore its file if that changed, and resume"
            )
        if step not in self._steps[analysis].get(run, ()) or (term and request not in self._terms):
            place = {"analysis": analysis, "run": run, "step": step}
            self._append(place | {"request": request, "term": term})

    def keyed(self, text: str) -> bytes:
        """A digest that nobody can compute without the site's own secret."""
        if not (path := self._path.with_name(NOISE_KEY)).exists():
            write_secret(path, secrets.token_bytes(32))
        return hmac.digest(path.read_bytes(), text.encode(), "sha256")

    def spend(self, analysis: str, question: str, rounds: int) -> bytes:
        """The key of the noise for a question, if the budget of `rounds` new questions allows it.

        All runs of the analysis share that budget, so one that starts afresh gains nothing.
        """
        key, ledger = self.keyed(f"noise/{analysis}/{question}"), f"{analysis}/noise"
        spent, name = self._steps[ledger].get("", ()), hmac.digest(key, b"name", "sha256").hex()
        if name not in spent and len(spent) >= rounds:
            raise Refusal(f"it has answered the {rounds:,} rounds that the plan's epsilon allows")
        self.add(ledger, "", name)
        return key

    def finish(self) -> None:
        """Record that the study has ended, so that the next one has its whole limits."""
        self._append({"finished": True})

    def _append(self, line: dict[str, Json]) -> None:
        append_json(self._path, line, self._durable)
        self._remember(line)

    def _remember(self, line: dict[str, Json]) -> None:
        if "finished" in line:
            self._steps.clear()
            return
        self._steps[line["analysis"]].setdefault(line["run"], set()).add(line["step"])
        if line["term"]:
            self._terms[line["request"]] = line["term"]


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,200}", name):
        raise SiteError(f"{name!r} cannot name a version of the private state")
    return name
