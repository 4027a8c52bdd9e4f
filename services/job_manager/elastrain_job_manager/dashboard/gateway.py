"""The gRPC API as JSON over HTTP. Each call passes the same guard, and reaches the same object."""

import asyncio
import json
import logging
import posixpath
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote

from aiohttp import web
from google.protobuf import json_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from elastrain.base.errors import ElastrainError, InvalidInputError, NotFoundError
from elastrain.base.rpc import wire
from elastrain.v1.blob_service_pb2 import ReadBlobsRequest
from elastrain.v1.folder_pb2 import Folder
from elastrain.v1.job_service_pb2 import GetJobRequest, GetOutputsRequest
from elastrain_job_manager.dashboard import routes
from elastrain_job_manager.dashboard.downloads import Replies, as_tar, next_blob
from elastrain_kit.rpc_server import Guard, WhileValid

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 256 * 1024
MAX_BODY_SECONDS = 10
MAX_NESTING = 16

_READ_BLOBS = "elastrain.v1.BlobService.ReadBlobs"
_GET_JOB = "elastrain.v1.JobService.GetJob"
_STATUS_OF_CODE = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "FAILED_PRECONDITION": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}


class _Download(NamedTuple):
    name: str
    blobs: ReadBlobsRequest
    content: Callable[[Replies], AsyncIterator[bytes]]


class Gateway:
    def __init__(self, apis: Mapping[ModuleType, object], guard: Guard, while_valid: WhileValid) -> None:
        self._guard, self._while_valid = guard, while_valid
        self._methods = {
            method.full_name: getattr(api, method.name)
            for module, api in apis.items()
            for service in module.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }

    async def call(self, request: web.Request) -> web.StreamResponse:
        """A streamed reply is one JSON object a line, and ends with {"error": ...} if it breaks off."""
        method = routes.CALLS[request.path]
        caller = await self._guard(method.full_name, bearer_token(request))
        result = self._methods[method.full_name](_parsed(await _body(request), method), caller)
        if not method.server_streaming:
            body = await asyncio.to_thread(_json_line, await result)
            return web.Response(body=body, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        try:
            async with self._while_valid(bearer_token(request)):
                await _stream(request, response, (_json_line(reply) async for reply in result))
        except Exception as error:
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            await response.write(json.dumps({"error": _described(error)}).encode() + b"\n")
        finally:
            await result.aclose()
        return response

    async def download(self, request: web.Request) -> web.StreamResponse:
        """From a form, since only then does a browser write a large file straight to disk."""
        form = dict(parse_qsl((await _body(request)).decode(errors="replace")))
        token, job = form.get("token", ""), f"jobs/{form.get('job', '')}"
        caller = await self._guard(routes.DOWNLOAD.open_to, token)
        if form.get("code") == "true":
            wanted = await self._code(job, caller)
        else:
            wanted = await self._output(job, form.get("path", ""), form.get("run", "0"), caller)
        response = web.StreamResponse(
            headers={
                # Never a page: it is the user's file, and this is the dashboard's origin.
                "Content-Type": "application/octet-stream",
                "Content-Disposition": f"attachment; filename*=UTF-8''{quote(wanted.name, '')}",
                "Content-Security-Policy": "default-src 'none'; sandbox allow-downloads",
            }
        )
        try:
            replies = self._methods[_READ_BLOBS](wanted.blobs, await self._guard(_READ_BLOBS, token))
            async with aclosing(replies), self._while_valid(token):
                await _stream(request, response, wanted.content(replies))
        except Exception:
            if response.prepared and request.transport:
                request.transport.abort()  # so that a part does not pass for the whole
            raise
        return response

    async def _output(self, job: str, path: str, run: str, caller: object) -> _Download:
        if not re.fullmatch(r"[0-9]{1,9}", run):
            raise InvalidInputError("run: give the number of one of the job's runs.")
        listing = GetOutputsRequest(name=job, run=int(run))
        outputs = await self._methods[routes.DOWNLOAD.open_to](listing, caller)
        digest = next((entry.digest for entry in outputs.entries if entry.path == path), "")
        if not digest:
            raise NotFoundError(f'The job has no output file "{path[:200]}".')
        blobs = ReadBlobsRequest(parent=job, digests=[digest])
        return _Download(posixpath.basename(path), blobs, lambda replies: next_blob(replies, digest))

    async def _code(self, name: str, caller: object) -> _Download:
        job = await self._methods[_GET_JOB](GetJobRequest(name=name), caller)
        uploads, digest = f"users/{job.user}", job.spec.workdir_digest
        # Asked for no blob, it still refuses all but the owner.
        await anext(self._methods[_READ_BLOBS](ReadBlobsRequest(parent=uploads), caller), None)
        if job.files_expired:
            raise NotFoundError(f"The files of job {job.id} have been deleted. {job.files_removal}".strip())
        if not digest:
            raise NotFoundError(f"Job {job.id} was given no files.")
        listing = ReadBlobsRequest(parent=uploads, digests=[digest])
        async with aclosing(self._methods[_READ_BLOBS](listing, caller)) as replies:
            entries = Folder.FromString(b"".join([data async for data in next_blob(replies, digest)])).entries
        blobs = ReadBlobsRequest(parent=uploads, digests=[entry.digest for entry in entries if entry.digest])
        root, mtime = f"job-{job.id}-code", job.create_time.seconds
        return _Download(f"{root}.tar", blobs, lambda replies: as_tar(replies, entries, root, mtime))


def bearer_token(request: web.Request) -> str:
    token = request.headers.get("Authorization", "").removeprefix("Bearer").strip()
    return token.encode(errors="replace").decode()  # a header's stray bytes come as lone surrogates


def error_response(error: Exception) -> web.Response:
    described = _described(error)
    status = _STATUS_OF_CODE.get(described["code"], 500)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.json_response({"error": described}, status=status, headers=headers)


def _described(error: Exception) -> dict[str, str]:
    if isinstance(error, ElastrainError):
        return {"code": wire.code_of(error).name, "message": str(error)}
    # Its text can hold another user's data.
    log.error("A request to the dashboard failed", exc_info=error)
    return {"code": "INTERNAL", "message": "The job manager failed. Its log has the cause."}


async def _body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"The body took more than {MAX_BODY_SECONDS} s.") from None


def _parsed(body: bytes, method: MethodDescriptor) -> Message:
    message = GetMessageClass(method.input_type)()
    try:
        text = body.decode().strip() or "{}"
        if not text.startswith("{"):
            raise json_format.ParseError("it is not a JSON object")
        return json_format.Parse(text, message, max_recursion_depth=MAX_NESTING)
    except (json_format.ParseError, UnicodeError) as error:
        raise InvalidInputError(f"The body is not a {method.input_type.name}: {str(error)[:400]}") from None


def _json_line(message: Message) -> bytes:
    fields: Any = json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


async def _stream(request: web.Request, response: web.StreamResponse, chunks: AsyncIterator[bytes]) -> None:
    """The headers wait for the first chunk, so that a refusal still gets its own status."""
    async for chunk in chunks:
        await response.prepare(request)
        await response.write(chunk)
