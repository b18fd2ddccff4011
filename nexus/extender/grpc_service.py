"""pipego's gRPC service. Its descriptors are made from our models, so there is no generated code."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args, get_origin

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from nexus.errors import SetupError
from nexus.extender import messages
from nexus.extender.pipego import decide
from nexus.plugins.policy_file import PolicyFile

PACKAGE = "scheduler"
THREADS = 16
MAX_CALLS = 1000
MAX_REQUEST_BYTES = 16 << 20

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {str: _Field.TYPE_STRING, bool: _Field.TYPE_BOOL, int: _Field.TYPE_INT64}


def start(file: PolicyFile, host: str, port: int) -> tuple[grpc.Server, int]:
    """Start the gRPC server, and return it with the port that it got."""
    request_type, reply_type = _message_types()

    def send_server(wire: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            fields = json_format.MessageToDict(
                request_type.FromString(wire), preserving_proto_field_name=True
            )
        except DecodeError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        reply = decide(file.policy, messages.ServerRequest.model_validate(fields)).reply
        return bytes(reply_type(name=reply.name, error=reply.error).SerializeToString())

    methods: dict[str, Any] = {"SendServer": grpc.unary_unary_rpc_method_handler(send_server)}
    server = grpc.server(
        ThreadPoolExecutor(THREADS, "grpc"),
        [grpc.method_handlers_generic_handler(f"{PACKAGE}.ServerProto", methods)],
        # With so_reuseport, a second server on the port would silently take half of the calls.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)],
        maximum_concurrent_rpcs=MAX_CALLS,
    )
    address = f"[{host or '::'}]:{port}" if ":" in host or not host else f"{host}:{port}"
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(
            f"Cannot listen on --listen-url {address}: it is taken, or not this machine's."
        ) from None
    server.start()
    return server, port


def _message_types() -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="scheduler.proto", package=PACKAGE, syntax="proto3")
    outermost = (messages.ServerRequest, messages.ServerReply)
    for model in (
        messages.Resource,
        messages.Task,
        messages.Node,
        messages.Spec,
        messages.Metadata,
        *outermost,
    ):
        message = file.message_type.add(name=model.__name__)
        for number, declared in enumerate(model.model_fields.values(), start=1):
            is_list = get_origin(declared.annotation) is list
            kind: Any = get_args(declared.annotation)[0] if is_list else declared.annotation
            message.field.add(
                name=declared.alias,
                number=number,
                label=_Field.LABEL_REPEATED if is_list else _Field.LABEL_OPTIONAL,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".{PACKAGE}.{kind.__name__}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{PACKAGE}.{each.__name__}"))
        for each in outermost
    ]
