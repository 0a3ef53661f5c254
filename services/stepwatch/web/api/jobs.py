"""What the routes ask of the scheduled jobs."""

from typing import Protocol


class Jobs(Protocol):
    def run_now(self) -> None:
        """Returns when everything stored so far is rolled up and evaluated."""

    def retain_now(self, detail_days: float | None, steps_days: float | None) -> dict[str, int]:
        """A retention pass. Returns the rows that it moved, by table."""

    def publish_now(self) -> None:
        """Returns when the lake, if there is one, has everything stored so far."""

    def deletion_days(self) -> dict[str, float | None]:
        """The ages at which rows are deleted, by the names of their settings."""

    def delete_run(self, job: str, run: str) -> None: ...
