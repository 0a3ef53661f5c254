"""`dead_letters`: many messages are being refused."""

from collections.abc import Iterator

from stepwatch.alert_settings import OWN_JOB, DeadLetterFlood, Rules
from stepwatch.alerts.contract import Context, Finding, Key, Rule

_KEY = Key(OWN_JOB, "dead_letters", None, None, None, "dead_letters")
# Those already thrown away count too, or a flood of large messages would hide itself.
_RECENT = f"""
    SELECT count(*) + (SELECT coalesce(sum(count), 0) FROM drops
                       WHERE job = '{OWN_JOB}' AND run = 'dead_letters'
                         AND reported_at > $now - INTERVAL 5 MINUTE),
           mode(reason)
    FROM internal.letters WHERE received_at > $now - INTERVAL 5 MINUTE"""


class DeadLetters(Rule):
    name = _KEY.rule

    def __init__(self, settings: DeadLetterFlood) -> None:
        self._settings = settings

    def is_on(self, settings: Rules) -> bool:
        return self._settings.enabled

    def check(self, context: Context) -> Iterator[Finding]:
        if context.replay:
            return
        [(count, reason)] = context.db.execute(_RECENT, {"now": context.now}).fetchall()
        if count < self._settings.count:
            yield Finding(_KEY, "quiet", context.now.timestamp())
            return
        summary = (
            f"{count:,} messages were refused in five minutes, most often because {reason}. "
            "`stepwatch dead-letters` lists them."
        )
        yield Finding(_KEY, "firing", context.now.timestamp(), summary=summary)
