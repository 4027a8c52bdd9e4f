"""How the two ends of BatchService reach each other, and orders and pieces as its messages."""

import functools
import hmac
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import tensorflow as tf

from elastrain.data.source import Order, Piece
from elastrain.tls import SERVER_NAME
from elastrain.training.batches import Layout, Place, Share
from elastrain.v1.batch_service_pb2 import MakeBatchRequest, MakeBatchResponse

CHUNK_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Access:
    """What ties a server and its callers to one fit call of one job."""

    group_secret: str
    fit_index: int
    tls: bool = False

    @property
    def authorization(self) -> str:
        return f"Bearer {hmac.new(self.group_secret.encode(), b'batches', 'sha256').hexdigest()}"

    def listen(self, server: grpc.Server, address: str) -> int:
        """The port."""
        if not self.tls:
            return server.add_insecure_port(address)
        own = _credentials(self.group_secret)
        return server.add_secure_port(address, grpc.ssl_server_credentials([(own.key, own.certificate)]))

    def connect(self, address: str, options: list[tuple[str, Any]]) -> grpc.Channel:
        if not self.tls:
            return grpc.insecure_channel(address, options)
        trusted = grpc.ssl_channel_credentials(_credentials(self.group_secret).authority)
        return grpc.secure_channel(
            address, trusted, [*options, ("grpc.ssl_target_name_override", SERVER_NAME)]
        )


@functools.cache
def _credentials(group_secret: str) -> Any:
    from elastrain import certificates  # slow to import

    return certificates.group_credentials(group_secret)


def request_for(order: Order, fit_index: int, name: str, digest: str) -> MakeBatchRequest:
    place, share = order.place, order.share
    return MakeBatchRequest(
        fit_index=fit_index,
        input=name,
        digest=digest,
        seed=order.seed,
        epoch=place.epoch,
        round=place.round,
        index=place.index,
        first_part=share.first,
        end_part=share.end,
        parts=share.parts,
    )


def order_of(request: MakeBatchRequest) -> Order:
    place = Place(request.epoch, 0, request.round, request.index)
    return Order(request.seed, place, Share(request.first_part, request.end_part, request.parts))


def responses_for(piece: Piece, making_seconds: float) -> Iterator[MakeBatchResponse]:
    contents = [_bytes_of(array) for array in piece.arrays]
    response = MakeBatchResponse(batch_rows=piece.batch_rows, making_seconds=making_seconds)
    for array, content in zip(piece.arrays, contents, strict=True):
        response.arrays.add(shape=array.shape, size_bytes=len(content))
    chunk: list[memoryview] = []
    room = CHUNK_BYTES
    for content in contents:
        while len(content) > room:
            response.content = b"".join([*chunk, content[:room]])
            yield response
            response, content, chunk, room = MakeBatchResponse(), content[room:], [], CHUNK_BYTES
        chunk.append(content)
        room -= len(content)
    response.content = b"".join(chunk)
    yield response


def piece_of(responses: Iterator[MakeBatchResponse], layout: Layout) -> tuple[Piece, float]:
    """With the seconds that it took to make."""
    first = next(responses)
    buffers = [np.empty(array.size_bytes, np.uint8) for array in first.arrays]
    content = memoryview(first.content)
    for buffer in buffers:
        unfilled = buffer.data
        while len(unfilled):
            content = content or memoryview(next(responses).content)
            size = min(len(unfilled), len(content))
            unfilled[:size] = content[:size]
            unfilled, content = unfilled[size:], content[size:]
    next(responses, None)  # else the call would end as cancelled
    arrays = [
        _array_of(buffer, tuple(array.shape), spec.dtype)
        for buffer, array, spec in zip(buffers, first.arrays, layout.specs, strict=False)
    ]
    return Piece(arrays, first.batch_rows), first.making_seconds


def _bytes_of(array: Any) -> memoryview:
    if array.dtype.kind in "OSU":
        return memoryview(tf.io.serialize_tensor(tf.constant(array, tf.string)).numpy())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _array_of(buffer: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    if dtype == tf.string:
        return np.asarray(tf.io.parse_tensor(buffer.tobytes(), dtype).numpy(), object)
    return buffer.view(dtype.as_numpy_dtype).reshape(shape)
