import pytest


@pytest.fixture
def stored(pipeline, monkeypatch):
    """Points the client at the pipeline, and gives a function that queries what it sent."""
    monkeypatch.setenv("STEPWATCH_DATA", str(pipeline.store.folder))

    def query(sql):
        pipeline.drain()
        assert pipeline.rows("FROM dead_letters") == []
        return pipeline.tuples(sql)

    return query
