from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from stepwatch.gateway.intake import Receipt, TopicPosition
from stepwatch.topics.contract import Message
from stepwatch.wire.batches import BATCH_TYPE, MOST_BATCH_BYTES
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import Envelope, Envelopes
from tests.support.gateway import gateway, seal, send
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import wait_until


def send_together(http, *envelopes):
    body = Envelopes(envelopes=envelopes).SerializeToString()
    return http.post("/v1/envelopes", content=body, headers={"Content-Type": BATCH_TYPE})


def test_each_of_many_requests_is_answered_with_the_position_that_holds_it(any_site):
    service = any_site.start("gateway")
    sent = [seal_steps(Sealer(), [make_step()], Origin("j", "r", str(n))) for n in range(120)]
    sent[50].version = 9
    with httpx.Client(base_url=service.url, trust_env=False, timeout=60) as http:
        with ThreadPoolExecutor(20) as pool:
            answers = list(pool.map(lambda envelope: send(http, envelope), sent))
        assert 'outcome="accepted",path="/v1/envelopes"} 119.0' in http.get("/metrics").text
    assert answers.pop(50).status_code == 400
    del sent[50]
    promised = {
        Message(TopicPosition(**answer.json()["positions"][0]).position(), each.SerializeToString())
        for answer, each in zip(answers, sent, strict=True)
    }
    with closing(any_site.transport.reader()) as reader:
        reader.seek(dict.fromkeys(reader.extents(), 0))
        held = set()
        wait_until(lambda: held.update(reader.poll(0.1)) or len(held) >= len(sent))
    assert held == promised


def test_several_envelopes_in_one_request_all_go_in_or_none():
    with gateway() as (http, topics):
        sealer = Sealer()
        receipt = Receipt.model_validate_json(send_together(http, seal(sealer), seal(sealer)).text)
        assert [position.offset for position in receipt.positions] == [1, 2]
        refusals = {
            "version 0": send_together(http, seal(sealer), Envelope()),
            "no envelope": send_together(http),
            "at most": send_together(http, seal(payload=bytes(MOST_BATCH_BYTES))),
        }
        for reason, answer in refusals.items():
            assert (answer.status_code, reason in answer.text) == (400, True)
        assert topics.sequences == [1, 2]


def test_busy_route_is_described_and_takes_no_other_method():
    with gateway() as (http, _):
        route = http.get("/openapi.json").json()["paths"]["/v1/envelopes"]["post"]
        assert set(route["requestBody"]["content"]) == {"application/x-protobuf", BATCH_TYPE}
        assert "Receipt" in str(route["responses"]["200"])
        assert http.get("/v1/envelopes").status_code == 405
