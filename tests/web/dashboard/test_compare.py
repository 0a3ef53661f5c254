"""The Compare page's headline, and which runs its address means."""

from contextlib import closing
from functools import partial

import pytest

from stepwatch.queries.guard import Limits, run_fixed_query
from tests.reports.made_up import looped, op, send, send_workers, timed
from tests.support.browser import open_page
from tests.support.pipeline import Pipeline
from tests.web.dashboard.test_tools import browse, words

OP = "<b>model/" + "encoder/layer_11/" * 5 + "norm"


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("compare"))) as pipeline:

        def query(sql, params):
            return run_fixed_query(pipeline.store, sql, params, Limits(60, 1000)).table

        run = partial(send, pipeline, query)
        for name, ms in (("a", 4), ("b", 8)):
            run(name, timed([96 + ms] * 30), [[op("matmul", 96), op(OP, ms)]] * 30, job="ops")
        for name, ms in (("a", 99), ("slow", 199)):
            steps = {str(n): looped([ms if n == 17 else 99] * 40, 1) for n in range(32)}
            send_workers(pipeline, query, name, steps, job="ranks")
        run("only", timed([10] * 9), job="new")
        with browse(pipeline.store) as client:
            yield client


def test_headline_names_the_op_or_the_worker_and_fits_a_phone(web):
    with open_page(viewport={"width": 390, "height": 800}) as page:
        for job, named in (("ops", f"op {OP}"), ("ranks", "worker 17")):
            page.goto(str(web.base_url.join(f"/compare?b_job={job}")))
            assert page.inner_text(".verdict.bad h2") == f"In B, {named} takes 100% longer"
            assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize(
    ("query", "status", "expected"),
    [
        ("b_run=only", 200, "This is the job's first run"),
        ("b_run=new/only", 200, "This is the job's first run"),
        ("b_job=new", 200, "This is the job's first run"),
        ("b_run=slow", 200, "A is ranks a"),
        ("b_run=slow&a_run=a", 200, "A is ranks a"),
        ("b_run=slow&a_run=only", 200, "A is new only"),
        ("a_run=ops/a", 200, "B is ops b"),
        ("a_job=ops&b_job=new", 200, "A is ops b"),
        ("b_run=a", 400, "Several jobs have a run 'a', so fill in the job: 'ops', 'ranks'."),
        ("b_run=only&a_run=a", 400, "Several jobs have a run 'a'"),
        ("a_job=gone&b_job=new", 400, "There is no job 'gone'"),
        ("b_run=olny", 400, "the nearest are 'new/only'"),
    ],
)
def test_address_is_explained_in_the_pages_own_terms(web, query, status, expected):
    response = web.get(f"/compare?{query}")
    assert response.status_code == status
    assert expected in words(response)
    assert "--" not in words(response)
