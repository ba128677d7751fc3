"""Putting a session together from an adapter, the rules and the run folder's writer."""

import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainprobe.adapters.common.adapter import Adapter, adapter_of, settled
from trainprobe.analysis.rank_notifier import RankNotifier
from trainprobe.core.config.settings import Settings
from trainprobe.core.errors import SettingsError
from trainprobe.core.launch import current_launch
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.hooks import StepHooks
from trainprobe.core.runtime.schedule import check_monitors
from trainprobe.core.runtime.session import Session
from trainprobe.core.source import Source
from trainprobe.endings.watch import EndWatch
from trainprobe.exporters.store.attempts import default_folder
from trainprobe.exporters.store.incidents import IncidentFolder
from trainprobe.exporters.store.resume import earlier_run
from trainprobe.exporters.store.writer import RunWriter
from trainprobe.replay.judge import Incidents
from trainprobe.replay.session import ReplayPlan, Replays
from trainprobe.replay.trial import trial_of_this_process
from trainprobe.rules.catalogue import RuleSet
from trainprobe.rules.engine import RuleEngine
from trainprobe.rules.view import RunContext

# Each session that is running, with the `out` that it was given.
_running: "weakref.WeakKeyDictionary[Session, Path | None]" = weakref.WeakKeyDictionary()


def start_recording(model: Any, optimizer: Any, settings: Settings) -> tuple[Session | None, Path]:
    """Start a session for a model and optimizer. Return it, or None on a rank that does not record, and its folder.

    An earlier session with the same `out` is stopped if it records the same optimizer, and otherwise flushed.
    """
    model = settled(model)
    adapter = adapter_of(model, optimizer)
    followed = adapter.follow(model, optimizer, settings.exact)
    recorded_ids = _recorded_object_ids([hooks.source for hooks in followed])
    for earlier_session in [session for session, out in list(_running.items()) if out == settings.out]:
        if not earlier_session.active or not recorded_ids.isdisjoint(_recorded_object_ids(earlier_session.sources())):
            earlier_session.stop()  # as when a notebook cell is run again
        else:
            earlier_session.flush()  # the new attempt may continue from its last step
    out = settings.out or default_folder()
    session = open_session(replace(settings, out=out), adapter, followed)
    if session is not None:
        _running[session] = settings.out
    return session, out


def open_session(
    settings: Settings, adapter: Adapter, followed: list[StepHooks], stays_open: bool = False
) -> Session | None:
    """Build and start a session with its writer, rules, replays and `EndWatch`. Return None if `ranks` omits this rank.

    With `stays_open`, as under `trainprobe run`, the session goes on when all its optimizers are gone.
    """
    launch = current_launch()
    if settings.ranks is not None:
        if launch.world_size is not None and min(settings.ranks) >= launch.world_size:
            raise SettingsError(
                f"setting 'ranks': this job has no rank {min(settings.ranks)}. The nearest is {launch.world_size - 1}."
            )
        if launch.rank not in settings.ranks:
            return None
    check_monitors(settings, adapter.monitors, [hooks.source for hooks in followed])
    assert settings.out is not None
    rules, policy = RuleSet(settings.rules), FailurePolicy(settings.strict)
    is_first_rank = launch.rank == min(settings.ranks or [0])
    compares_ranks = is_first_rank and (launch.world_size or 1) > 1
    notifiers = [RankNotifier(settings.notify)] if compares_ranks and settings.notify else []
    writer = RunWriter(settings.out, settings, launch, notifiers)
    context = RunContext(writer.attempt, launch.rank, earlier_run(settings.out, writer.attempt, launch.rank))
    context.world_size = launch.world_size or 1
    engine = RuleEngine(rules, settings.accumulation_steps, writer.vocabulary, context, policy.warn)
    incident_folder = IncidentFolder(settings.out, writer.attempt, launch.rank)
    incidents = (
        None
        if settings.bad_step is None
        else Incidents(settings.bad_step, incident_folder, writer.attempt, launch.rank)
    )
    trial = trial_of_this_process(launch.rank) if stays_open else None
    plan = ReplayPlan(adapter.make_replayer, settings, incidents, writer.attempt, launch.rank, trial)
    extend = partial(Replays, plan) if plan.settings_on else None
    session = Session(settings, adapter.monitors, writer, policy, engine if rules else None, stays_open, extend)
    session.start(followed)
    session.end_listener = watch = EndWatch(writer, adapter.platform, settings.stall_s, is_first_rank)
    watch.start(session)
    return session


def _recorded_object_ids(sources: list[Source]) -> set[int]:
    """Return the ids of the sources' optimizers or, for a source with no optimizer, of its parameters."""
    optimizers = [(source, source.optimizer.instance) for source in sources]
    return {
        id(recorded)
        for source, optimizer in optimizers
        for recorded in (source.model.parameters().parameters if optimizer is None else [optimizer])
    }
