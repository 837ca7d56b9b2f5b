"""How a running job changes: by an edit, as it follows its plant, or as a device is forgotten."""

from collections import Counter

from msgspec.structs import replace

from aggregator.audit import in_words, job_changes
from aggregator.jobs.revising import Compiled, NotCompiled
from aggregator.jobs.run import JobRun
from aggregator.jobs.settings import apply_edit, graph_keys, refusal, revises
from covey.algorithms import algorithm_of
from covey.codec import weights_id
from covey.conventions import Conventions
from covey.job import Job
from covey.job.data import Data
from covey.plan import seeded_weights
from covey.plan.halves import cut_of
from covey.privacy.strictness import stricter_keys
from covey.revision import FIRST

_TRIES = 3
_STOPPED = "training has stopped, and devices send nothing of their data"


class EditableJob(JobRun):
    """Decides what each change ends, what it compiles anew, and whether it earns more rounds."""

    _asked_back = Counter[str]()

    def begin(self, compiled: Compiled) -> None:
        if not self._profiling.compiling:
            return
        revisions, is_first = self.revisions, not self.revising.last
        if is_first:
            revisions.begin(compiled.revision)
        graph = FIRST if is_first else revisions.add(compiled.revision)
        for content in filter(None, (compiled.trunk, compiled.whole)):
            revisions.add(content)
        weights = self.halves.start_from(graph, compiled.weights)
        seeded = seeded_weights(revisions[graph].plan)
        from_seed = seeded is not None and weights_id(seeded) == weights_id(weights)
        self._profiling.forget()
        self.use_graph(graph)
        self.revising.on_compiled(graph)
        self.rounds.begin(self.history.begin(weights, seeded=from_seed), graph)
        self.rollout.skip_to(self.rounds.progress.round)
        self._settle(self._as_measured(self.settings.job))
        carried = "" if is_first else f", of which {compiled.carried:.0%} carry over from the last"
        self.log.notice(f"the model has {len(compiled.weights):,} weights{carried}")
        if cut := cut_of(revisions[graph].plan):
            self.log.notice(str(cut))
        self.log.note("compile", "")

    def on_not_compiled(self, event: NotCompiled) -> None:
        """It waits for an edit. Or if nobody asked for this revision, it goes on without."""
        if not self._profiling.compiling:
            return
        self.log.note("compile", text := f"the model can't be built: {event.reason}")
        if self.revising.seeks_classes and not self.revising.keys:
            self.revising.seek_classes(False)
            self._change_graph()
        else:
            self.rounds.wait_for(text)

    def _change_graph(self) -> None:
        """Begin on the graph that the job now calls for."""
        for part in (self.rounds, self.cohorts.rounds, self.stats, self._uploads):
            part.abandon()
        self._profiling.forget()
        self.rounds.drop_residuals()
        self.use_graph(self.revising.wanted_graph)
        self.revising.skip_profiling(always=self._is_budgeted)
        self.rounds.on_edited()

    def _as_measured(self, job: Job) -> Job:
        """A sampling period or a unit that the job leaves open stays that of the last model."""
        if (revision := self.revising.last) is None:
            return job
        last = revision.data
        # A period that was measured with the time's unit mistaken is as wrong as that was.
        period = last.sampling_period if job.data.time_unit == last.time_unit else None
        return replace(job, data=job.data.settled(Conventions(period or 0.0, last.units)))

    def outcome_of(self, edited: Job) -> tuple[Job, list[str]]:
        """The job that an edit would leave, and the keys that can't change."""
        if self.revising.last is None:
            return edited, []
        return apply_edit(self.settings.job, self._as_measured(edited))

    def edit(self, edited: Job) -> bool:
        """True if the job has changed."""
        before, compiled = self.settings.job, self.revising.last is not None
        job, refused = self.outcome_of(edited)
        why = refused and f"an edit was not applied: {refusal(refused, before).one_line}"
        self.log.note("edit", why or "")
        if stricter_keys(job, before):
            self._abandon_polls()
            self.contributions.forget()
        unmet, was_stopped = ", ".join(stricter_keys(edited, job)), self.settings.stopped
        self.stop_training(
            f"the stricter {unmet} can't be applied to a model that has trained without it. Give "
            "the job another name and retire this one, or change it back to go on as before."
            if unmet
            else ""
        )
        if job == before:
            return was_stopped != self.settings.stopped
        self.apply_settings(job)
        revised = compiled and revises(before, job)
        self.revising.record(in_words(job_changes(before, job)), revision=revised)
        described = (job.data, job.privacy) != (before.data, before.privacy)
        if compiled and (graph_keys(before, job) or (described and self.revisions.profiling)):
            self.log.note("compile", "")
            self._change_graph()
        elif not compiled and (described or graph_keys(before, job)):
            self._profiling.forget()
        if job.compression != before.compression:
            self.participants.want_sums_again()
        self._go_on(anew=revised)
        most = self.polls.stages.most_rounds()
        if most is not None and job.train.rounds > most:
            self.settings.end_after(most)
            text = f"the privacy budget runs out after {most} rounds, so training stops there"
            self.log.note("budget", f"{text}, whatever train.rounds says")
        else:
            self.log.note("budget", "")
        return True

    def _go_on(self, *, anew: bool) -> None:
        """With `anew`, a job whose rounds are done gets as many again, but not under epsilon."""
        settings, round = self.settings, self.rounds.progress.round
        if anew and 0 < settings.last_round <= round and not self._is_budgeted:
            spent, dense = self.participants.spent, self.participants.dense
            term = replace(
                settings.term, rounds_before=round, spent_before=spent, dense_before=dense
            )
            settings.set_term(term)
        self.rounds.on_edited()
        self.rollout.forgive()
        self.log.note("patience", "")
        self._has_work(not self.rounds.finished)

    def stop_training(self, why: str) -> None:
        """For privacy that is wanted and is not in force. With no reason, training goes on."""
        text = why and f"{_STOPPED}: {why}"
        if bool(why) != self.settings.stopped:
            self._abandon_polls()
            self._drop_candidate()
            self.settings.stop(bool(why))
            self.rounds.on_edited()
            self.reviews.add_everyone()
        self.log.note("privacy", text)
        if why or self.rounds.progress.waiting.startswith(_STOPPED):
            self.rounds.wait_for(text)

    def retire(self) -> None:
        self._drop_candidate("the job was retired")
        self._abandon_polls()

    def _abandon_polls(self) -> None:
        """Their answers are forgotten unread, before the stages that they were put with change."""
        for part in (self.rounds, self.cohorts.rounds, self.stats, self._uploads):
            part.abandon()
        if self._profiling.poll:
            self._profiling.forget()
        if self.rollout.poll:
            self._drop_candidate()

    def _drop_candidate(self, why: str = "the job's privacy settings became stricter") -> None:
        if candidate := self.rollout.current:
            self.rollout.withdraw(why)
            if not (candidate.cohort or candidate.proposed):
                self.rollout.reopen()

    def advance(self) -> bool:
        if not self.settings.stopped and self._following.is_due():
            self._follow()
        if self.rounds.finished and not (self.state.paused or self.settings.stopped):
            self._merge_sites()
        return super().advance()

    def _merge_sites(self) -> None:
        """A finished job has one more round for them, and a few if that fails."""
        back, settings = self.participants.back_from_outage(), self.settings
        self._asked_back = Counter({x.address: self._asked_back[x.address] for x in back})
        if any(count < _TRIES for count in self._asked_back.values()):
            self._asked_back.update(self._asked_back.keys())
            before = self.rounds.progress.round + 1 - settings.job.train.rounds
            settings.set_term(replace(settings.term, rounds_before=before))
            self.log.notice("a site is back from an outage, so there is one more round")
            self._go_on(anew=False)

    def conclude(self, delivered: bool) -> None:
        super().conclude(delivered)
        self.log.note("revision", self._earlier_release_note())
        self.log.note("unserved", self._unserved_note())

    def _unserved_note(self) -> str:
        if (live := self.releases.live) is None or self.halves.is_served(live.revision):
            return ""
        return (
            f"no device serves release {live.number}, which takes about "
            f"{self.halves.cut(live.revision).serve_mb:g} MB. Raise split.device_mb, or run the "
            "file from `covey export` elsewhere"
        )

    def _follow(self) -> None:
        """Within the job's budgets, and never against what an operator has said."""
        job, current, live = self.settings.job, self.revisions.current, self.releases.live
        held = self.state.paused or self.rollout.state.pinned or self._is_budgeted
        chosen = job.train.serve_only or (live and live.proposed)
        if held or chosen or not (job.train.follow and current):
            return
        classes, fixed = current.profile.classes, job.model.classes or job.privacy.classes
        least = self.polls.stages.least_devices
        if classes and not fixed and (why := self._following.new_classes(classes, least)):
            self.revising.seek_classes(True)
            self._change_graph()
            self._go_on_for(f"{why}, so the model is revised", "revise")
        elif (
            live
            and self.state.done
            and (why := self._following.fall(live, classifies=bool(classes)))
        ):
            self._go_on_for(f"{why}, so the job trains again", "train")

    def _go_on_for(self, why: str, operation: str) -> None:
        self.revising.record(why, revision=operation == "revise")
        self.audit(operation, why)
        self.log.notice(why)
        self._go_on(anew=True)

    def on_forgotten(self, address: str) -> str:
        """Without one device, a masked sum would differ from the last by just what it gave."""
        solves = algorithm_of(self.settings.job).keeps_answers and not self.polls.stages.hides
        self._uploads.forget(address)
        if not (remains := super().on_forgotten(address)):
            return ""
        if not solves:
            return f"{remains}: only a new job starts without that"
        self._go_on(anew=True)
        until = "resume" if self.state.paused else "unpin" * self.rollout.state.pinned
        when = until and f", though none ships until `covey {until}`"
        return (
            f"{self.name} is solved again without it{when}. Its earlier releases keep what it gave"
        )

    def _earlier_release_note(self) -> str:
        live, data = self.releases.live, self.settings.job.data
        if live is None or (revision := self.revisions[live.revision]).data == data:
            return ""
        served = replace(revision.data_under(data), labels=revision.data.labels)
        edited = [k for k in Data.__struct_fields__ if getattr(served, k) != getattr(data, k)]
        if not edited:
            return ""
        way = "The edit ships with a release of the newest revision"
        most = self.polls.stages.most_rounds()
        if most is not None and self.rounds.progress.round >= most:
            way = "The privacy budget is spent, so the edit needs a new job"
        elif self.state.done:
            way += ": make one live, or raise train.rounds to train another"
        keys = ", ".join(f"data.{key}" for key in edited)
        return f"release {live.number} is served with the {keys} that it was trained with. {way}."
