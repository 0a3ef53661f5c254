"""`dead_letters`: many messages are being refused."""

from datetime import datetime

from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import OWN_JOB, DeadLetterFlood
from stepwatch.alerts.findings import Finding, Key

_KEY = Key(OWN_JOB, "dead_letters", None, None, None, "dead_letters")
# Those already thrown away count too, or a flood of large messages would hide itself.
_RECENT = f"""
    SELECT count(*) + (SELECT coalesce(sum(count), 0) FROM drops
                       WHERE job = '{OWN_JOB}' AND run = 'dead_letters'
                         AND reported_at > $now - INTERVAL 5 MINUTE),
           mode(reason)
    FROM dead_letters WHERE received_at > $now - INTERVAL 5 MINUTE"""


def find_flood(db: DuckDBPyConnection, rule: DeadLetterFlood, now: datetime) -> Finding:
    [(count, reason)] = db.execute(_RECENT, {"now": now}).fetchall()
    if not rule.enabled or count < rule.count:
        return Finding(_KEY, "quiet", now.timestamp())
    summary = (
        f"{count:,} messages were refused in five minutes, most often because {reason}. "
        "`stepwatch dead-letters` lists them."
    )
    return Finding(_KEY, "firing", now.timestamp(), summary=summary)
