"""The rules. A new one is a subclass of `contract.Rule`, listed here, with its settings."""

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.contract import Rule
from stepwatch.alerts.rules.dead_letters import DeadLetters
from stepwatch.alerts.rules.latency_regression import LatencyRegression
from stepwatch.alerts.rules.memory_growth import MemoryGrowth
from stepwatch.alerts.rules.memory_limit import MemoryLimit
from stepwatch.alerts.rules.memory_regression import MemoryRegression
from stepwatch.alerts.rules.non_finite import NonFinite
from stepwatch.alerts.rules.sql import UsersRule
from stepwatch.alerts.rules.stalled import Stalled
from stepwatch.alerts.rules.straggler import Straggler
from stepwatch.alerts.rules.worker_died import WorkerDied
from stepwatch.store.database import Store


def make_built_in_rules(settings: AlertSettings) -> list[Rule]:
    return [
        *(MemoryGrowth(), MemoryLimit(), MemoryRegression(), LatencyRegression(), Straggler()),
        *(Stalled(), NonFinite(), WorkerDied(), DeadLetters(settings.dead_letters)),
    ]


def make_sql_rules(settings: AlertSettings, store: Store) -> list[Rule]:
    return [UsersRule(rule, store) for rule in settings.sql]
