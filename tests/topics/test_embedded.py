"""What only the embedded topics do."""

import random
import sqlite3
from contextlib import closing

from stepwatch.topics.contract import Partition
from stepwatch.topics.embedded import FILE_NAME

STEPS = Partition("stepwatch.steps", 0)


def test_file_shrinks_once_it_is_nearly_empty_and_keeps_the_rest(pipeline):
    def count_megabytes():
        with closing(sqlite3.connect(pipeline.transport.data / FILE_NAME)) as db:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return db.execute(query).fetchone()[0] // 10**6

    noise = random.Random(1)
    values = [noise.randbytes(100_000) for _ in range(100)]
    pipeline.put_raw(*values)
    with closing(pipeline.transport.reader()) as reader:
        reader.trim({STEPS: 60})
        assert count_megabytes() == 10
        reader.trim({STEPS: 97})
        assert count_megabytes() == 0
        reader.seek({STEPS: 97})
        assert [message.value for message in reader.poll(0)] == values[97:]
