"""What we assume of other programs: NATS, PostgreSQL, SQLite, gRPC, browsers and webhooks' receivers."""

import asyncio
import datetime
import signal
import socket
import sqlite3
import ssl
from collections import Counter
from contextlib import closing

import grpc
import nats
import psycopg
import pytest
import sqlalchemy as sa
from aiohttp import web
from cryptography import x509

from elastrain.base.errors import ElastrainError, UnavailableError
from elastrain.base.rpc import connection as rpc_connection
from elastrain.base.rpc import tls
from elastrain.base.rpc.connection import Connection, patiently
from elastrain.v1 import blob_service_pb2 as blobs
from elastrain.v1.blob_service_pb2_grpc import BlobServiceStub
from elastrain.v1.event_pb2 import Event
from elastrain.v1.job_pb2 import JobSpec
from elastrain_job_manager.domain.records import JobRecord, UserRecord
from elastrain_job_manager.loops import webhook
from elastrain_job_manager.store.database import Database
from elastrain_kit import certificates
from elastrain_kit.bus import STREAM, SUBJECT_PREFIX, LocalBus, in_background, open_bus, run_on_events
from elastrain_kit.rpc_server import service_token_guard, serving
from tests.support.postgres import Postgres
from tests.support.tools import free_port, is_listening, require
from tests.support.waiting import wait_for

ALICE = UserRecord("alice", False, None, 1.0, None)


async def until(condition):
    return await asyncio.to_thread(wait_for, condition)


async def publish(bus, number):
    async with asyncio.timeout(30):
        while True:
            try:
                return await bus.publish(Event(id=number, type=Event.TYPE_JOB_ENDED), str(number))
            except UnavailableError:
                await asyncio.sleep(0.05)


def test_events_resume_after_nats_refused_the_token_and_under_an_admins_own_limits(machine):
    port, settings = free_port(), machine.folder / "nats.conf"
    url = f"nats://right@127.0.0.1:{port}"

    def require_token(token):
        store = f'jetstream {{store_dir: "{machine.folder}"}}'
        settings.write_text(f'listen: "127.0.0.1:{port}"\n{store}\nauthorization {{token: {token}}}\n')

    async def scenario():
        async with await nats.connect(url) as admin:
            await admin.jetstream().add_stream(name=STREAM, subjects=[f"{SUBJECT_PREFIX}*"], max_bytes=2**20)
        heard = []
        async with (
            open_bus(url) as bus,
            in_background(bus.listen("test", lambda delivery: heard.append(delivery.event.id))),
        ):
            await publish(bus, 1)
            await until(lambda: heard)
            for token, is_connected in [("other", False), ("right", True)]:
                require_token(token)
                machine.processes["nats"].send_signal(signal.SIGHUP)
                await until(lambda wanted=is_connected: bus.is_connected == wanted)
            await publish(bus, 2)
            await until(lambda: 2 in heard)

    require_token("right")
    machine.start("nats", require("nats-server"), "--config", settings)
    wait_for(lambda: is_listening(port))
    asyncio.run(scenario())


@pytest.mark.parametrize("ticks", range(4))
def test_a_service_stops_even_if_an_event_wakes_it_at_that_moment(ticks):
    async def scenario():
        bus, rounds = LocalBus(), []
        loop = asyncio.create_task(run_on_events(bus, "test", {0}, 600, lambda: rounds.append(1)))
        await until(lambda: rounds)
        await bus.publish(Event(), "1")
        for _ in range(ticks):
            await asyncio.sleep(0)
        loop.cancel()
        await asyncio.wait([loop], timeout=10)
        return loop.cancelled()

    assert asyncio.run(scenario())


def test_a_tls_url_never_sends_its_token_to_a_nats_server_without_tls():
    async def scenario():
        received = asyncio.get_running_loop().create_future()

        async def plain_server(reader, writer):
            writer.write(b'INFO {"server_id":"x","version":"2.9.0","auth_required":true,"max_payload":9}\r\n')
            data = await reader.read(4096)
            writer.close()
            if not received.done():
                received.set_result(data)

        async with await asyncio.start_server(plain_server, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            async with open_bus(f"tls://the-token@127.0.0.1:{port}"):
                return await asyncio.wait_for(received, 30)

    assert b"the-token" not in asyncio.run(scenario())


@pytest.mark.slow
def test_a_read_only_postgresql_is_an_outage_and_another_encoding_is_refused():
    async def scenario(database, server):
        def set_read_only(value):
            server.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            server.execute("SELECT pg_reload_conf()")
            wait_for(lambda: server.execute("SHOW transaction_read_only").fetchone() == (value,))

        await database.write(lambda tx: tx.save_user(ALICE))
        set_read_only("on")
        for _ in range(2):  # on the connection that it had, and on a new one
            with pytest.raises(UnavailableError, match="read-only"):
                await database.write(lambda tx: tx.save_user(ALICE))
        assert await database.read(lambda tx: tx.user("alice")) == ALICE
        set_read_only("off")
        await database.write(lambda tx: tx.save_user(ALICE))
        await database.close()

    with Postgres() as postgres, psycopg.connect(postgres.url(), autocommit=True) as server:
        asyncio.run(scenario(Database(postgres.new_database()), server))
        server.execute("CREATE DATABASE old ENCODING 'SQL_ASCII' TEMPLATE template0")
        with pytest.raises(ElastrainError, match=r"SQL_ASCII.*UTF8"):
            Database(postgres.url("old"))


def test_sqlite_is_sent_nothing_that_version_3_34_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 34, 1))

    async def scenario():
        database = Database(tmp_path / "elastrain.db")
        await database.write(lambda tx: (tx.save_user(ALICE), tx.add_job(JobRecord("alice", JobSpec(), 0))))
        await database.close()

    def note(connection, cursor, statement, *rest):
        statements.append(statement)

    statements = []
    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        asyncio.run(scenario())
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)

    assert any(statement.startswith("INSERT INTO jobs") for statement in statements)
    assert [each for each in statements if "RETURNING" in each or "DROP COLUMN" in each] == []


class EndlessBlobs:
    WriteBlobs = None

    async def FindMissingBlobs(self, request, caller):
        return blobs.FindMissingBlobsResponse(digests=["none"])

    async def ReadBlobs(self, request, caller):
        while True:
            yield blobs.ReadBlobsResponse(chunk={"data": bytes(2**20)})


def serving_blobs(calls=None):
    return serving("test", "127.0.0.1:0", {blobs: EndlessBlobs()}, service_token_guard("token"), calls)


def test_a_caller_that_hangs_up_is_counted_as_cancelled(caplog):
    def read_a_little(address):
        with closing(Connection(address, "token")) as connection:
            next(BlobServiceStub(connection.channel).ReadBlobs(blobs.ReadBlobsRequest()))

    async def scenario():
        async with serving_blobs(calls := Counter()) as address:
            for _ in range(5):
                await asyncio.to_thread(read_a_little, address)
            await until(lambda: calls.total() == 5)
        return calls

    assert asyncio.run(scenario()) == {("ReadBlobs", "CANCELLED"): 5}
    assert "Traceback" not in caplog.text


def test_a_name_is_looked_up_again_while_nothing_answers(monkeypatch):
    """Here a channel stays with the address that it first found, as gRPC's does for up to two minutes."""
    addresses, open_channel = {"head:7410": f"127.0.0.1:{free_port()}"}, grpc.insecure_channel
    monkeypatch.setattr(
        grpc, "insecure_channel", lambda name, options: open_channel(addresses[name], options)
    )
    monkeypatch.setattr(rpc_connection, "_FRESH_CHANNEL_SECONDS", 0.1)

    async def scenario():
        with closing(Connection("head:7410", "token")) as connection:
            call, request = (
                BlobServiceStub(connection.channel).FindMissingBlobs,
                blobs.FindMissingBlobsRequest(),
            )
            with pytest.raises(UnavailableError):
                call(request)
            async with serving_blobs() as addresses["head:7410"]:
                return await asyncio.to_thread(patiently, lambda: call(request), 20)

    assert asyncio.run(scenario()).digests == ["none"]


@pytest.mark.parametrize("spare", [None, "spare"])
def test_running_servers_renew_a_certificate_that_safari_accepts(tmp_path, monkeypatch, spare):
    def certificate_at(port):
        trusting = ssl.create_default_context(cadata=authority.decode())
        trusting.set_alpn_protocols(["h2"])
        with trusting.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname="head"
        ) as link:
            return x509.load_der_x509_certificate(link.getpeercert(binary_form=True))

    async def scenario():
        https = await asyncio.start_server(
            lambda _, out: out.close(), "127.0.0.1", 0, ssl=identity.for_https()
        )
        async with https, serving_blobs() as address:
            ports = [https.sockets[0].getsockname()[1], int(address.rpartition(":")[2])]
            before = [await asyncio.to_thread(certificate_at, port) for port in ports]
            monkeypatch.undo()
            return before, [await asyncio.to_thread(certificate_at, port) for port in ports]

    today, days = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    monkeypatch.setattr(certificates, "_now", lambda: today - 800 * days)
    certificates.ensure_certificates(tmp_path, ["head"])
    identity = certificates.ensure_certificates(tmp_path, [], spare and tmp_path / spare)
    authority = identity.read(tls.AUTHORITY_FILE)
    with tls.presenting(identity):
        before, after = asyncio.run(scenario())

    assert all(each.not_valid_after_utc < today + 30 * days for each in before)
    assert all(each.not_valid_after_utc > today + 800 * days for each in after)
    assert all(each.not_valid_after_utc - each.not_valid_before_utc <= 825 * days for each in before + after)


def run_webhook(tmp_path, monkeypatch, status_for, expected):
    """Sends the events a, b and c. Returns the first `expected` bodies that were accepted."""
    monkeypatch.setattr(webhook, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(webhook, "MAX_RETRY_SECONDS", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    accepted, cursor = [], tmp_path / "cursor"

    async def receive(request):
        if (status := status_for(body := await request.json(), accepted)) == 200:
            accepted.append(body)
        return web.Response(status=status)

    async def scenario():
        await (runner := web.ServerRunner(web.Server(receive))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        database, url = Database(tmp_path / "elastrain.db"), f"http://127.0.0.1:{runner.addresses[0][1]}/"
        await webhook.mark_start(database, cursor)
        await database.write(lambda tx: [tx.add_event(Event.TYPE_NODE_JOINED, text) for text in "abc"])
        async with in_background(webhook.call_webhook(database, url, cursor)):
            await until(lambda: len(accepted) == expected and cursor.read_text() == "3")
        await database.close()
        await runner.cleanup()

    asyncio.run(scenario())
    return accepted


@pytest.mark.parametrize("refusal", [400, 500])
def test_a_chat_service_that_refuses_other_fields_gets_the_text(tmp_path, monkeypatch, refusal):
    got = run_webhook(tmp_path, monkeypatch, lambda body, _: 200 if set(body) == {"text"} else refusal, 3)
    assert got == [{"text": text} for text in "abc"]


def test_an_event_on_which_the_receiver_fails_blocks_no_other_and_comes_later(tmp_path, monkeypatch):
    def status_for(body, accepted):
        return 500 if body["text"] == "a" and len(accepted) < 2 else 200

    assert [body["message"] for body in run_webhook(tmp_path, monkeypatch, status_for, 3)] == ["b", "c", "a"]
