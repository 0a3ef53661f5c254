"""Users' SQL, which runs in query processes that can be killed.

`guard` and `stream` are the ways in. They wait for a turn in the `pool`, and follow an `execution`
while a `snapshot` of the store answers its scans. `process/` is what runs on the other side.

A package named `query` would take the place of the function `stepwatch.query` when it is imported.
"""
