"""The gRPC services' names, and the options that both of their ends need."""

import os

LISTENER = "tensorflow.EventListener"
WATCHES = "stepwatch.wire.v1.Watches"

# A refusal would fail the user's run, so no message is too large.
ANY_SIZE = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
PING_MS = 3_000


def quiet_grpc() -> None:
    """Call before importing grpc, in our own processes only. We report its failures ourselves."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
