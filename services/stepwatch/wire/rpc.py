"""The gRPC services' names, and the options that both of their ends need."""

import os

LISTENER = "tensorflow.EventListener"
WATCHES = "stepwatch.wire.v1.Watches"

# A refusal fails the user's run, so the listener takes twice what one envelope can hold, and the
# other ends take anything.
MAX_MESSAGE_BYTES = 256 << 20
ANY_SIZE = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
PING_MS = 3_000


def credentials(token: str | None) -> tuple[tuple[str, str], ...]:
    """A call's metadata."""
    return (("authorization", f"Bearer {token}"),) if token else ()


def quiet_grpc() -> None:
    """Call before importing grpc, in our own processes only. We report its failures ourselves."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
