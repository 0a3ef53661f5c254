"""The part of a run that a report covers: a worker, a phase, and a range of time or of steps."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Filters:
    """What is empty leaves nothing out. Ranges include both their ends."""

    worker: str = ""
    phase: str = ""
    micros: tuple[int, int] | None = None
    steps: tuple[int, int] | None = None

    @property
    def condition(self) -> str:
        """SQL for a table with the step's columns. A row of no phase belongs to every phase."""
        clauses = {
            "worker = $worker": self.worker,
            "coalesce(phase, $phase) = $phase": self.phase,
            "started_at BETWEEN make_timestamptz($first_us::BIGINT)"
            " AND make_timestamptz($last_us::BIGINT)": self.micros,
            "step BETWEEN $first_step AND $last_step": self.steps,
        }
        chosen = [clause for clause, value in clauses.items() if value]
        return " AND ".join(["job = $job", "run = $run", *chosen])

    @property
    def params(self) -> dict[str, Any]:
        """The values in `condition`, but for `$job` and `$run`."""
        named: dict[str, Any] = {"worker": self.worker, "phase": self.phase}
        params = {name: value for name, value in named.items() if value}
        if self.micros:
            params["first_us"], params["last_us"] = self.micros
        if self.steps:
            params["first_step"], params["last_step"] = self.steps
        return params


WHOLE_RUN = Filters()
