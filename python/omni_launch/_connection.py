"""The gRPC channel to a launcher.

The messages' classes come from the server's reflection service. So they always suit the binary, and the package has no
generated code, which would tie it to one version of protobuf.
"""

import threading
from collections.abc import Iterator
from typing import Any, Protocol, cast

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from omni_launch._launcher import Launcher
from omni_launch._results import OmniError

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
SERVING = b"\x08\x01"
"""An encoded `HealthCheckResponse` whose status is `SERVING`."""
EXIT_SECONDS = 5
"""How long a launcher whose port has closed may take to exit."""


class Call(Protocol):
    """A stream of `GenerateEvent` messages."""

    def __iter__(self) -> Iterator[Any]: ...

    def cancel(self) -> bool:
        """End the stream, and the server's work on it."""


class Connection:
    """A launcher with its channel, which are closed together."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._channel: grpc.Channel | None = None
        self._is_closed = False
        self._offering = threading.Lock()

    def open(self) -> None:
        """Start the launcher and connect, and return once the model is ready."""
        self._channel = channel = grpc.insecure_channel(self._launcher.start(), OPTIONS)
        pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

        def message_class(name: str) -> Any:  # noqa: ANN401 - the class is made at run time
            return GetMessageClass(pool.FindMessageTypeByName(name))

        try:
            # If a failing start ends the server while gRPC connects, the first call may never finish. So that call is
            # this one, which can be cancelled, and reflection's come later.
            watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            self._launcher.ended.add_done_callback(lambda _: watch.cancel())
            is_ready = SERVING in watch
            watch.cancel()
            if is_ready:
                self.request_class: type = message_class("omni.v1.GenerateRequest")
                event = message_class("omni.v1.GenerateEvent")
                self._generate = channel.unary_stream("/omni.v1.ImageService/GenerateStream", None, event.FromString)
        except (grpc.RpcError, KeyError) as error:
            raise OmniError(self._launcher.cause_of_exit(EXIT_SECONDS) or f"cannot reach the server: {error}") from None
        if not is_ready:
            raise OmniError(self._launcher.cause_of_exit(EXIT_SECONDS) or "the server stopped before it was ready")
        self._launcher.hide()

    def offer(self, request: bytes) -> Call | None:
        """Send a request. Return its call once it is in the server's queue, or `None` if there is no room yet."""
        with self._offering:
            if self._is_closed:
                raise self.explain(None)
            call = self._generate(request, metadata=[("authorization", f"Bearer {self._launcher.key}")])
        # A call that is accepted gets headers at once, and one that is refused gets only a status.
        if call.initial_metadata():
            return cast("Call", call)
        if call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return None
        raise self.explain(call)

    def explain(self, failure: grpc.RpcError | None) -> OmniError:
        """Return the error for a call that failed: the server's message, or why there is no server."""
        if self._is_closed or failure is None:
            return OmniError("this Omni is closed; make a new one")
        is_gone = failure.code() == grpc.StatusCode.UNAVAILABLE
        return OmniError((is_gone and self._launcher.cause_of_exit(EXIT_SECONDS)) or failure.details())

    def close(self) -> None:
        """Cancel all calls, and stop the launcher."""
        try:
            with self._offering:
                self._is_closed = True
            if self._channel is not None:
                self._channel.close()
        finally:
            self._launcher.stop()
