import json

import pytest

from stepwatch.queries.guard import Limits, run_query


@pytest.fixture
def query(pipeline):
    """Guarded, with parameters that have been through JSON, and with room for no long result."""

    def query(sql, params):
        result = run_query(pipeline.store, sql, json.loads(json.dumps(params)), Limits(60, 1000))
        assert not result.truncated
        return result.table

    return query
