"""Topics for a fleet, through kafka-python.

Both ends connect when they are made, so that a wrong setting is told at once. After any failure
they drop their connections and make new ones: a client that has seen an outage or a recreated
topic may hold stale leaders, epochs and sequence numbers.
"""
