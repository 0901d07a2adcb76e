"""Server reflection with the protos' comments, which generated Python code leaves out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc


class _Reflection(reflection.ReflectionServicer):
    def ServerReflectionInfo(self, request_iterator: Any, context: Any) -> Iterator[Any]:
        for reply in super().ServerReflectionInfo(request_iterator, context):
            files = reply.file_descriptor_response.file_descriptor_proto
            for index, file in enumerate(files):
                files[index] = _commented().get(FileDescriptorProto.FromString(file).name, file)
            yield reply


def enable(services: Sequence[str], server: grpc.Server) -> None:
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
        _Reflection([*services, reflection.SERVICE_NAME]), server
    )


@functools.cache
def _commented() -> dict[str, bytes]:
    """Each public proto file's descriptor with its comments, by file name."""
    described = FileDescriptorSet.FromString(resources.files("omnictl.v1").joinpath("protos.binpb").read_bytes())
    return {file.name: file.SerializeToString() for file in described.file}
