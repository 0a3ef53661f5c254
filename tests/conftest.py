import os
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from stepwatch.client.warn import warned  # noqa: E402
from tests.support.broker import Broker  # noqa: E402
from tests.support.empty_store import ensure_store  # noqa: E402
from tests.support.pipeline import Pipeline  # noqa: E402
from tests.support.site import Site  # noqa: E402

pytest_plugins = ["tests.support.marks"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test may see the settings, folders or server of whoever runs it."""
    for name in [name for name in os.environ if name.startswith("STEPWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("STEPWATCH_SPOOL", str(tmp_path / "spool"))
    monkeypatch.chdir(tmp_path)
    warned.clear()


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    broker = Broker(tmp_path_factory.mktemp("kafka"))
    broker.start()
    yield broker
    broker.stop()


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture
def kafka_site(tmp_path, broker):
    with closing(Site(tmp_path, broker.address)) as site:
        yield site


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.outside)])
def any_site(request, tmp_path):
    kafka = request.getfixturevalue("broker").address if request.param == "kafka" else None
    with closing(Site(tmp_path, kafka)) as site:
        yield site


@pytest.fixture
def pipeline(tmp_path):
    with closing(Pipeline(ensure_store(tmp_path / "data"))) as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def tf1():
    import tensorflow

    return tensorflow.compat.v1
