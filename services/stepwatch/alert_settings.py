"""The `[alerts]` part of stepwatch.toml."""

from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

# The job in the alerts and drops that are about Stepwatch itself, and the rules that watch it.
OWN_JOB = "stepwatch"
RULE_FAILED = "rule_failed"
OWN_RULES = (RULE_FAILED, "dead_letters")

Severity = Literal["warning", "critical"]


def matches(name: str, pattern: str) -> bool:
    # As a glob, `sweep[3]` does not match the job of that name.
    return name == pattern or fnmatchcase(name, pattern)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Rule(_Section):
    enabled: bool = True


class MemoryGrowth(_Rule):
    least_bytes: int = Field(0, ge=0, description="Growth that totals less than this is ignored.")


class MemoryLimit(_Rule):
    fraction: float = Field(0.9, gt=0, le=1, description="Fires at this share of the limit.")


class MemoryRegression(_Rule):
    ratio: float = Field(1.15, gt=1, description="Fires at this many times the earlier peak.")
    runs: int = Field(5, ge=1, description="How many earlier runs to compare with.")
    ignored_tags: tuple[str, ...] = Field(
        (
            *("*commit*", "git*", "sha", "*_sha", "branch", "*version", "rev*", "build*", "*seed"),
            *(
                "id",
                "run_id",
                "job_id",
                "name",
                "run_name",
                "user*",
                "owner",
                "team",
                "host*",
                "node",
                "attempt",
            ),
            *("date", "time", "timestamp", "note*"),
        ),
        description="Globs on the tags in which runs may differ and still be alike.",
    )


class LatencyRegression(_Rule):
    ratio: float = Field(1.5, gt=1, description="Fires at this many times the usual step plus gap.")


class Straggler(_Rule):
    ratio: float = Field(1.5, gt=1, description="Fires at this many times the other workers' time.")


class Stalled(_Rule):
    seconds: float = Field(600, gt=0, description="Fires after this long without a step.")


class NonFinite(_Rule):
    ignored_metrics: tuple[str, ...] = Field(
        (), description="Globs on the names of losses that may rightly be NaN or infinite."
    )


class WorkerDied(_Rule):
    pass


class Rules(_Section):
    memory_growth: MemoryGrowth = MemoryGrowth.model_validate({})
    memory_limit: MemoryLimit = MemoryLimit.model_validate({})
    memory_regression: MemoryRegression = MemoryRegression.model_validate({})
    latency_regression: LatencyRegression = LatencyRegression.model_validate({})
    straggler: Straggler = Straggler.model_validate({})
    stalled: Stalled = Stalled.model_validate({})
    non_finite: NonFinite = NonFinite.model_validate({})
    worker_died: WorkerDied = WorkerDied()


class SqlRule(_Section):
    name: str = Field(pattern=r"^[A-Za-z][\w-]{0,63}$")
    sql: str
    for_seconds: float = Field(0, ge=0)
    severity: Severity = "warning"


class Receiver(_Section):
    type: Literal["webhook", "alertmanager", "apprise"]
    url: str = Field(min_length=1, repr=False)
    jobs: tuple[str, ...] = ("*",)
    min_severity: Literal["warning", "critical"] = "warning"


class DeadLetterFlood(_Rule):
    count: int = Field(100, ge=1, description="Fires at this many in five minutes.")


class AlertSettings(Rules):
    dead_letters: DeadLetterFlood = DeadLetterFlood.model_validate({})
    jobs: dict[str, dict[str, dict[str, Any]]] = {}
    sql: tuple[SqlRule, ...] = ()
    notify: tuple[Receiver, ...] = ()
    group_seconds: float = Field(10, ge=0)

    def for_job(self, job: str) -> Rules:
        """The rules, with the overrides of every pattern that matches, the last one on top."""
        matching = [p for p in self.jobs if matches(job, p)]
        return self._overridden(matching) if matching else self

    def _overridden(self, patterns: list[str]) -> Rules:
        values = self.model_dump(include=set(Rules.model_fields))
        for pattern in patterns:
            for rule, changes in self.jobs[pattern].items():
                values[rule] = values.get(rule, {}) | changes
        return Rules.model_validate(values)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for pattern in self.jobs:
            try:
                self._overridden([pattern])
            except ValidationError as error:
                first = error.errors()[0]
                place = ".".join(map(str, ("jobs", pattern, *first["loc"])))
                raise ValueError(f"{place}: {first['msg']}") from error
        names = [*Rules.model_fields, *OWN_RULES, *(rule.name for rule in self.sql)]
        if len(set(names)) < len(names):
            raise ValueError("two rules have the same name")
        return self
