import pytest

from stepwatch.errors import UsageError
from stepwatch.settings import load
from stepwatch.topics.kafka.announcements import Assembler, encode
from stepwatch.topics.kafka.provision import MESSAGE_BYTES
from stepwatch.topics.shard_map import Announcement, ShardMap
from stepwatch.topics.transport import Transport


def test_long_announcement_counts_only_when_whole():
    whole = Announcement(1, 4, frozenset(("\0" * 256, f"{n:\0>256}") for n in range(600)))
    first, *rest = messages = encode(whole)
    assert rest
    assert max(map(len, messages)) < MESSAGE_BYTES
    assembler = Assembler()
    # A shard that crashed while announcing starts again, and its parts are not mixed.
    assert not any(map(assembler.add, [encode(whole)[0], b"junk", b"{}", *rest, *rest]))
    assert assembler.add(first) == whole


@pytest.mark.parametrize(
    ("counts", "ready", "awaited_by_3"),
    [
        ({}, 1, [0, 1, 2]),
        ({1: 4, 2: 4, 3: 4}, 1, [0]),
        ({0: 4, 1: 4, 3: 4}, 2, [2]),
        ({0: 2, 1: 4, 2: 4, 3: 4}, 2, [0]),
        ({0: 4, 1: 2, 2: 4, 3: 4}, 2, [1]),
        ({0: 4, 1: 4, 2: 4, 3: 4}, 4, []),
        (dict.fromkeys(range(8), 8), 4, []),
    ],
)
def test_shard_is_ready_once_all_older_ones_count_it(counts, ready, awaited_by_3):
    known = ShardMap(Announcement(*each) for each in counts.items())
    assert (known.count_ready(4), known.find_awaited(3)) == (ready, awaited_by_3)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"shard": 1}, "setting shard: .* below shards, which is 1"),
        ({"shards": 3, "shard": 3}, "setting shard: .* below shards, which is 3"),
        ({"shards": 0}, "setting shards: "),
        ({"shards": 3, "shard_urls": "http://a,http://b"}, "shards is 3, so give that many URLs"),
        ({"shards": 2, "shard_urls": "http://a,http://a/"}, "cannot have the same URL"),
    ],
)
def test_settings_that_disagree_are_refused(given, error):
    with pytest.raises(UsageError, match=error):
        load(**given)


def test_one_pattern_gives_every_url_and_embedded_topics_are_refused():
    settings = load(shards=2, shard_urls="http://s-{shard}:1")
    assert settings.shard_urls == ("http://s-0:1", "http://s-1:1")
    for open_end in (Transport.of(settings).publisher, Transport.of(settings).reader):
        with pytest.raises(UsageError, match="more than one needs Kafka"):
            open_end()
