"""The coordinator's side of a study on real sites, from the first request to the results."""

import shutil
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fedspan.core import provenance, unfinished
from fedspan.core.errors import FedspanError, Refusal, RunFolderError, SettingError, SiteError
from fedspan.core.runfolder import UNFINISHED
from fedspan.core.storage import files_in, locked
from fedspan.core.studyfolder import StudyRecord, check_writable, read_study
from fedspan.core.types import Json
from fedspan.engines import require
from fedspan.engines.folder.coordinator import FolderTransport
from fedspan.engines.folder.files import Folder
from fedspan.engines.folder.order import Superseded
from fedspan.protocol.coordinator import Silence, named_sites
from fedspan.protocol.envelope import digest
from fedspan.protocol.exchange import Exchanger, Objected
from fedspan.protocol.secure.signing import Relay
from fedspan.protocol.transport import Notify, Transport
from fedspan.study.amending import Heading, Results
from fedspan.study.fitting import Fitting, warn
from fedspan.study.invitation import Invitation
from fedspan.study.latest import LatestRun, result_digest
from fedspan.study.roster import Roster
from fedspan.study.studyfile import StudyFile
from fedspan.study.through_folder import next_run, open_folder, seals

#: How long the sites that are connected get to hear that every analysis has failed.
FAILURE_NOTICE_SECONDS = 10.0


@dataclass(frozen=True)
class Coordination:
    """Runs a study on real sites. It is saved as it goes, and the same call takes it up again.

    Args:
        exchange: Replaces the study file's `folder`.
        once: Raise `Awaiting` where it would wait for files.
    """

    study: StudyFile
    out: Path
    notify: Notify
    exchange: str | None = None
    once: bool = False

    def run(self, overwrite: bool = False, corrected: bool = False) -> StudyRecord:
        """Ask for all that `out` lacks of the plan.

        Args:
            overwrite: Keep no result.
            corrected: Ask the sites whether their files have changed, even if the study has ended.
        """
        study, out = self.study, self.out
        self._check()
        # Masks follow from all of the invitation, so a secure run cannot go on under another.
        plan = digest(
            study.invitation().fingerprint
            if study.deployed.secure
            else [study.deployed.to_json(), study.sites]
        )
        if study.folder is not None and not overwrite and (latest := LatestRun.read(study)):
            if latest.has_ended(out, plan) and not corrected:
                return self._ended(latest)
            latest.refuse_other_folder(out)
        created = not out.exists()
        job: Json = self._unfinished_job(plan, overwrite, corrected)
        if study.invite(self.notify):
            self.notify(f"The invitation is new: every site needs {study.invitation_path}.")
        if job and job.get("release") != provenance.VERSION:
            self.notify(
                "Another release of fedspan began this study. Its regressions and descriptive "
                "tables start again, and the other analyses go on."
            )
        folder = None if study.folder is None else self._folder(begins=not job)
        run = (job or {}).get("run") or next_run(study, folder, overwrite)
        with locked(out):
            kept = {} if overwrite else self._results().to_keep()
            job = self._take_up(job, run, plan, kept)
            try:
                while True:
                    try:
                        return self._go_on(job, plan, folder)
                    except Objected as objected:
                        job = self._meet(objected.args[0], job, plan, folder)
            except Superseded:
                unfinished.write_job(out, job | {"failed": True})  # so --overwrite gives it up
                raise
            except SiteError:
                if unfinished.read_job(out) is not None:
                    self.notify(f"The run is saved. Go on with: {unfinished.resuming(out)}")
                raise
            finally:
                if created and not any(path.name != ".lock" for path in files_in(out)):
                    shutil.rmtree(out, ignore_errors=True)

    def _results(self) -> Results:
        return Results(self.out, self.study.invitation(), self.study.deployed)

    def _take_up(self, job: Json, run: str, plan: str, kept: Mapping[str, str]) -> Json:
        """Write the job as this command goes on with it, or else a new one that keeps these."""
        study, roster = self.study, Roster.read(self.study.secrets)
        roster.with_run(study.invitation().study, study.sites).write(study.secrets)
        job = job or unfinished.begin_job(self.out, "deploy", {"study": study.path, "plan": plan})
        if kept and "kept" not in job:
            self.notify(f"Kept, and not asked for again: {', '.join(kept)}.")
        versions = {site: own for site, own in roster.versions.items() if site in study.sites}
        job = {"run": run, "attempts": {}, "exchanges": 0, "kept": kept, "versions": versions} | job
        job.setdefault("has_grid", roster.has_grid)
        job |= {"failed": False, "release": provenance.VERSION}
        job["with"] |= {"exchange": self.exchange, "once": self.once}
        unfinished.write_job(self.out, job)
        return job

    def _go_on(self, job: Json, plan: str, folder: Folder | None) -> StudyRecord:
        if folder is not None:
            out = str(self.out.absolute())
            LatestRun(job["run"], out, plan, None, self.exchange).begin(self.study)
        with self._connect(job["run"], folder) as transport, provenance.running(job.get("typed")):
            return self._fit(transport, job)

    def _meet(self, grounds: Json, job: Json, plan: str, folder: Folder | None) -> Json:
        """The job that meets the sites' objections. It raises if one has another invitation."""
        study, roster = self.study, Roster.read(self.study.secrets)
        again = [name for own in grounds.values() for name in own.get("again", ())]
        kept = {name: key for name, key in job["kept"].items() if name not in again}
        versions = {
            site: own["version"]
            for site, own in grounds.items()
            if isinstance(own.get("version"), int)
            and own["version"] != job["versions"].get(site, 1)
        }
        for site, version in versions.items():
            self.notify(f"Site {site!r} has version {version} of its data.")
        if again := [name for name in job["kept"] if name not in kept]:
            self.notify(f"Asked for again, for {named_sites(list(grounds))}: {', '.join(again)}.")
        has_grid = job["has_grid"] or any(own.get("has_grid") for own in grounds.values())
        if begins_anew := bool(versions) or has_grid != job["has_grid"]:  # No checkpoint fits.
            roster = replace(roster, versions={**roster.versions, **versions}, has_grid=has_grid)
            roster.write(study.secrets)
            job = self._take_up(None, next_run(study, folder, False), plan, kept)
        else:
            asked = [each.name for each in study.deployed.analyses if each.name not in job["kept"]]
            job["attempts"] |= {name: job["attempts"].get(name, 0) + 1 for name in ["", *asked]}
            unfinished.write_job(self.out, job := job | {"kept": kept})
        stale = [site for site, own in grounds.items() if own.get("stale")]
        if stale or not (begins_anew or again):
            raise SiteError(
                f"no sum was taken, since {named_sites(stale or list(grounds))} "
                f"need{'s' * (len(stale) < 2)} the new invitation: send {study.invitation_path}"
            )
        return job

    def _check(self) -> None:
        self.study.check_deployable()
        if self.study.folder is None:
            if self.once or self.exchange:
                raise SettingError("--once and --exchange are for a study with a `folder`")
            require("flower")
        self.study.public_keys()
        sys.path.append(str(self.study.path.parent))  # for a study's own module
        self.study.deployed.check()

    def _ended(self, latest: LatestRun) -> StudyRecord:
        """Return the finished study, after writing each site's last file again if it was lost."""
        try:
            self._through_folder(latest.run, self._folder(begins=False)).repeat_last()
        except SiteError as error:  # the folder may rightly be gone by now
            self.notify(f"warning: {error}.")
        record = read_study(self.out)
        again = "has ended with no result: start it again with --overwrite"
        self.notify(f"{self.out} {'is already finished' if record.runs else again}.")
        self.notify("If a site has corrected its file, run this once with --corrected.")
        return record

    def _unfinished_job(self, plan: str, overwrite: bool, corrected: bool) -> Json:
        """The job of the run to go on with, or None to begin a new one.

        With `once` the same command is typed at every hand-over, so there `overwrite` gives up
        only a run that has failed.
        """
        out = self.out
        unfinished.check_is_ours(out)
        job = unfinished.read_job(out)
        goes_on = job and (not overwrite or (self.once and not job.get("failed")))
        if job and goes_on and job["command"] == "deploy" and job["with"].get("plan", plan) == plan:
            return job
        study, results = self.study, self._results()
        has_news = corrected or bool(job) or not results.is_up_to_date()
        check_writable(out, overwrite or (results.are_ours and has_news))
        # An edit of the study file alone may be a slip, for which no progress is given up.
        is_invited = Invitation.stored(study.invitation_path) == study.invitation()
        is_ours = job and job["with"].get("study") == str(study.path)
        if job and not (overwrite or (is_ours and (is_invited or job.get("failed")))):
            raise RunFolderError(
                f"{out} holds an unfinished run of another plan or invitation: restore the study "
                "file and the keys, amend the study with `fedspan deploy invite`, or replace the "
                "run with --overwrite"
            )
        return None

    def _connect(self, run: str, folder: Folder | None) -> AbstractContextManager[Transport]:
        study = self.study
        if folder is None:
            from fedspan.engines.flower.server import listen

            keys = {site: own.identity for site, own in study.public_keys().items()}
            return listen(study.secrets, *study.listening, keys, self.notify)
        return nullcontext(self._through_folder(run, folder))

    def _folder(self, begins: bool) -> Folder:
        return open_folder(self.study, self.exchange, self.notify, self.once, begins)

    def _through_folder(self, run: str, folder: Folder) -> FolderTransport:
        return FolderTransport(folder, seals(self.study), run, self.study.secrets / "outbox")

    def _fit(self, transport: Transport, job: Json) -> StudyRecord:
        """Fit the plan, write and send out the results, and keep what can be tried again."""
        study, out = self.study, self.out
        relay = Relay(out / UNFINISHED / "signed-replies")
        fingerprint, attempts = study.invitation().fingerprint, job["attempts"]
        attempt = sum(attempts.values())
        heading = Heading(
            fingerprint, job["run"], attempt, job["kept"], job["versions"], job["has_grid"]
        )
        exchanger = Exchanger(transport, job["run"], study.patience, notify=self.notify)
        exchanger.relay, exchanger.heading = relay, asdict(heading)
        plan = replace(study.deployed, has_grid=heading.has_grid)
        fitting = Fitting(plan, exchanger, out / UNFINISHED, attempts, True, job["kept"])

        def save_count() -> None:
            job["exchanges"] = exchanger.count
            unfinished.write_job(out, job)

        exchanger.count, exchanger.after = job["exchanges"], save_count
        fitting.run()
        for error in fitting.errors.values():
            if isinstance(error, Silence):
                raise error
        if fitting.fitted:
            Roster.read(study.secrets).with_results(study.public_keys()).write(study.secrets)
        results = self._results()
        record = results.completed(fitting.record(study.contents, fingerprint=fingerprint), heading)
        if not fitting.lone_error:
            record = results.write(record)
        resumable = [name for name, error in fitting.errors.items() if _is_repairable(error)]
        if fitting.fitted or fitting.kept or not resumable:
            self._tell_sites(fitting)
        if resumable:
            self._keep_for_another_try(fitting, resumable, job)
        else:
            if study.folder and not fitting.lone_error and (latest := LatestRun.read(study)):
                replace(latest, result=result_digest(out)).write(study)
            unfinished.discard(out)
        if fitting.lone_error:
            raise fitting.lone_error
        return record

    def _keep_for_another_try(self, fitting: Fitting, resumable: list[str], job: Json) -> None:
        """Keep the checkpoints of the analyses that can go on; the other failures start afresh."""
        for name in fitting.errors.keys() - resumable:
            shutil.rmtree(fitting.checkpoint_of(name), ignore_errors=True)
        job["attempts"] |= {name: job["attempts"].get(name, 0) + 1 for name in fitting.errors}
        held = self._results().to_keep()
        job["kept"] |= {name: held[name] for name in fitting.fitted}
        unfinished.write_job(self.out, job | {"failed": True})
        if not fitting.lone_error:
            self.notify(f"Try {', '.join(resumable)} again with: {unfinished.resuming(self.out)}")

    def _tell_sites(self, fitting: Fitting) -> None:
        transport = fitting.exchanger.transport
        receipts = fitting.tell_sites(
            self.study.patience if fitting.fitted else FAILURE_NOTICE_SECONDS
        )
        for site, receipt in receipts.items():
            if "error" in receipt.details:
                warn(f"site {site!r} did not store the result: {receipt.details['error']:.500}")
        missed = [site for site in transport.sites if site not in receipts]
        if missed and fitting.fitted and self.study.folder is None:
            warn(f"the result did not reach {named_sites(missed)}")


def _is_repairable(error: Exception) -> bool:
    """Whether the fit could go on from its checkpoint, with the same plan and files."""
    if isinstance(error, FedspanError):
        return isinstance(error, SiteError | RunFolderError) and not isinstance(error, Refusal)
    return True
