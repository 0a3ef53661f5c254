"""What is wrong with a run: one card for each rule, the likeliest cause first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from stepwatch.alerts.silences import IN_FORCE, Scope, unsilenced_workers
from stepwatch.reports.filters import Filters
from stepwatch.reports.runs import Run
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run.post_mortem import PostMortem, read_post_mortem
from stepwatch.web.dashboard.run.worker_times import Split, split_times

# Causes come before their symptoms: a leak fills memory, and a straggler slows every rank.
_RULES = ["worker_died", "non_finite", "memory_growth", "straggler", "memory_limit"]

_ALERTS = f"""
    SELECT *, list(DISTINCT worker) OVER (PARTITION BY rule) AS workers
    FROM alerts WHERE job = $job AND run = $run AND state <> 'resolved'
    QUALIFY 1 = row_number() OVER (
        PARTITION BY rule
        ORDER BY worker = $worker DESC, state, severity, limit_at, length(worker), worker)
    ORDER BY worker = $worker DESC, state, severity, list_position({_RULES}, rule), rule"""
# Enough of a straggler's latest steps to judge by, however long they are.
_LATELY = """
    SELECT epoch_us(last_step_at) AS last_us,
           last_us - greatest(600e6, 60e3 * last_step_ms)::BIGINT AS first_us
    FROM internal.workers
    WHERE job = $job AND run = $run AND worker = $worker AND last_step_at IS NOT NULL"""


@dataclass(frozen=True)
class Card:
    rule: str
    # The row of `alerts` that is the most urgent. A death whose alert is not open has none.
    alert: Mapping[str, Any] | None
    # Those with an open alert of this rule, and how many of them no silence covers.
    workers: tuple[str, ...] = ()
    unsilenced: int = 0
    death: PostMortem | None = None

    @property
    def worker(self) -> str | None:
        return self.death.worker if self.death else self._column("worker")

    @property
    def phase(self) -> str | None:
        if self.death and self.death.memory:
            return self.death.memory[0].phase
        return self._column("phase")

    @property
    def allocator(self) -> str | None:
        if self.death and self.death.memory and self.death.out_of_memory in ("certain", "likely"):
            return self.death.memory[0].allocator
        return self._column("allocator")

    def _column(self, name: str) -> str | None:
        return self.alert[name] if self.alert else None


def find_trouble(pages: Pages, run: Run, worker: str) -> list[Card]:
    """A chosen worker's own trouble leads. The rest of the run's is still there."""
    alerts = pages.rows(_ALERTS, **run.key, worker=worker)
    in_force = pages.rows(IN_FORCE, now=datetime.now(UTC)) if alerts else []
    silences = [Scope(**row) for row in in_force]
    cards = []
    for alert in alerts:
        heard = unsilenced_workers(silences, run.job, run.run, alert["rule"], alert["workers"])
        named = sorted(filter(None, alert["workers"]), key=lambda name: (len(name), name))
        cards.append(Card(alert["rule"], alert, tuple(named), len(heard)))
    death = read_post_mortem(pages, run, worker)
    if death is None:
        return cards
    if any(card.rule == "worker_died" for card in cards):
        return [replace(c, death=death) if c.rule == "worker_died" else c for c in cards]
    closed = Card("worker_died", None, death=death)
    return [closed, *cards] if run.status in ("failed", "lost") else [*cards, closed]


def explain_straggler(pages: Pages, run: Run, cards: list[Card]) -> list[Split]:
    """Its latest steps since the alert's onset, beside the other workers' in that time."""
    alert = next((card.alert for card in cards if card.rule == "straggler"), None)
    if alert is None:
        return []
    for lately in pages.rows(_LATELY, **run.key, worker=alert["worker"]):
        micros = lately["first_us"], lately["last_us"]
        steps = (alert["onset_step"], 2**63 - 1) if alert["onset_step"] is not None else None
        filters = Filters(alert["worker"], alert["phase"], micros, steps)
        return split_times(pages, run, filters)
    return []
