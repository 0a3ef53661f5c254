from math import inf, nan

import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.backtest import backtest
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_DEBUG_EVENTS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.alerts.rules.test_rules import at
from tests.support.history import make_debug
from tests.support.pipeline import ORIGIN, make_step


def seal_log(pipeline, number, values, origin=ORIGIN):
    metrics = [{"name": name, "value": value} for name, value in values.items()]
    payload = Payload(logs=[{"step": make_step(number, number or 0), "metrics": metrics}])
    return pipeline.sealer.seal(origin, TOPIC_STEPS, payload)


def list_alerts(pipeline, **settings):
    live = pipeline.rows("FROM alerts ORDER BY run")
    replayed = backtest(pipeline.store, AlertSettings(**settings), None, "non_finite")
    assert sorted(replayed.to_pylist(), key=lambda alert: alert["run"]) == live
    return live


def test_only_a_loss_fires(pipeline):
    losses = dict.fromkeys(("loss", "train_loss", "train/loss", "Loss/train", "lmLoss"), nan)
    losses |= {"val_loss": nan, "discriminator_loss": inf, "total_loss": -inf}
    others = dict.fromkeys(("best_loss", "loss_scale", "grad_norm", "min_loss", "eval_loss"), inf)
    others |= dict.fromkeys(("accuracy", "glossary", "loss_std", "mask_loss"), nan)
    settings = {"non_finite": {"ignored_metrics": ["mask_*"]}}
    pipeline.restart_alerts(**settings)
    pipeline.send(
        *(
            seal_log(pipeline, 3, {"loss": 1e30, name: value}, Origin("job", name, "0"))
            for name, value in (losses | others).items()
        )
    )
    pipeline.evaluate(at(5))
    assert {alert["run"] for alert in list_alerts(pipeline, **settings)} == set(losses)


def test_one_alert_names_the_first_step_though_it_arrives_late(pipeline):
    pipeline.send(seal_log(pipeline, 6, {"loss": 2.5}))
    pipeline.evaluate(at(10))
    assert list_alerts(pipeline) == []
    pipeline.send(*(seal_log(pipeline, n, {"loss": nan}) for n in (9, 8)))
    pipeline.evaluate(at(10))
    assert pipeline.value("SELECT summary FROM alerts") == "loss was NaN at step 8."
    pipeline.restart_alerts()
    for number, worker, value in (7, "1", inf), (10, "0", nan):
        pipeline.send(seal_log(pipeline, number, {"loss": value}, Origin("job", "run", worker)))
        pipeline.evaluate(at(10))
    [alert] = list_alerts(pipeline)
    assert (alert["state"], alert["severity"], alert["worker"]) == ("firing", "critical", "1")
    assert (alert["fired_step"], alert["summary"]) == (7, "loss was infinite at step 7.")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("step", "words"), [(49, "loss was NaN"), (50, "log (Log) produced")])
def test_tfdbg_names_the_op_unless_the_loss_was_bad_in_an_earlier_step(
    pipeline, order, step, words
):
    debug = Payload(debug=make_debug([make_step(50, 50.1)]))
    envelopes = [
        seal_log(pipeline, step, {"loss": nan}),
        pipeline.sealer.seal(ORIGIN, TOPIC_DEBUG_EVENTS, debug),
    ]
    for envelope in envelopes[::order]:
        pipeline.send(envelope)
        pipeline.evaluate(at(60))
    [alert] = list_alerts(pipeline)
    assert alert["fired_step"] == step
    assert alert["summary"].startswith(words)


def test_real_job_that_logs_a_nan_loss(site):
    server = site.start()
    program = """
        import stepwatch

        with stepwatch.init(job="diverges") as run:
            for n in run.iterate(range(20)):
                run.log(loss=1.0 if n < 12 else float("nan"), best_loss=float("inf"))"""
    assert site.job(program, env={"STEPWATCH_URL": server.url}).wait() == 0
    server.settle()
    assert server.rows("SELECT rule, state, summary FROM alerts") == [
        {"rule": "non_finite", "state": "firing", "summary": "loss was NaN at step 12."}
    ]
