"""Flower as a transport, with a toy responder. All of it runs on loopback."""

import os
import random
import re
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec

from fedspan.core.errors import SettingError, SiteError
from fedspan.core.portable import Factory
from fedspan.engines.flower import certificates, client, server
from fedspan.engines.flower.certificates import AUTHORITY, LOOPBACK, ensure_certificate
from fedspan.engines.flower.loopback import LoopbackSite, check_size, loopback
from fedspan.protocol.transport import Message
from tests.support.flaky_link import FlakyLink
from tests.support.responders import doubling

LAST = Message({"last": True})
WAIT = 60


def make_key(path):
    """Write a private key, and return its public half."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), formats.Encoding.PEM
    path.write_bytes(key.private_bytes(pem, formats.PrivateFormat.OpenSSH, formats.NoEncryption()))
    return key.public_key().public_bytes(pem, formats.PublicFormat.SubjectPublicKeyInfo).decode()


class Network:
    """A coordinator and sites in threads of this process."""

    def __init__(self, folder, pool):
        self.folder, self.tls, self.lines, self._pool = folder, folder / "tls", [], pool
        ensure_certificate(self.tls, [LOOPBACK])
        self.keys = {site: make_key(folder / site) for site in "ab"}
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]

    def listen(self):
        return server.listen(self.tls, LOOPBACK, self.port, self.keys, self.lines.append)

    def join(self, site, respond=doubling, port=None, timeout=20, tls=None):
        authority = ((tls or self.tls) / AUTHORITY).read_text()
        place = f"{LOOPBACK}:{port or self.port}", authority, self.folder / site, self.folder
        return self._pool.submit(client.serve, respond, *place, timeout, self.lines.append)


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", LOOPBACK)
    monkeypatch.setattr(server, "HOLD_SECONDS", 0.3)
    with ThreadPoolExecutor() as pool:
        yield Network(tmp_path, pool)


def numbers(values):
    return Message({}, {"x": np.asarray(values, float)})


def ask(transport, site, request):
    return dict(transport.ask({site: request}, WAIT))[site]


def test_replies_come_as_they_arrive_and_everyone_leaves_at_the_end(network, capfd, monkeypatch):
    release, events = threading.Event(), []
    monkeypatch.setattr(
        "flwr.supercore.telemetry.create_event", lambda *event: events.append(event)
    )

    def slow(request):
        release.wait(WAIT)
        return doubling(request)

    sites = [network.join("a", slow), network.join("b")]  # before there is a coordinator
    with network.listen() as transport:
        replies = transport.ask({"a": numbers([1]), "b": numbers([2, 3])}, WAIT)
        site, reply = next(replies)
        assert (site, reply.arrays["x"].tolist()) == ("b", [4, 6])
        release.set()
        assert [(site, reply.arrays["x"].tolist()) for site, reply in replies] == [("a", [2])]
        assert sorted(transport.online()) == ["a", "b"]
        assert dict(transport.ask({"a": LAST, "b": LAST}, WAIT)).keys() == {"a", "b"}
        assert [site.result(WAIT) for site in sites] == [None, None]
        assert not transport.online()
    assert capfd.readouterr() == ("", "")
    assert not events, "Flower was given an event to report"


def test_a_late_reply_is_not_taken_for_the_next_one(network):
    asked, release = threading.Event(), threading.Event()

    def slow(request):
        asked.set()
        release.wait(WAIT)
        return doubling(request)

    with network.listen() as transport:
        sites = [network.join("a", slow), network.join("b")]
        with closing(transport.ask({"a": numbers([1]), "b": numbers([1])}, WAIT)) as replies:
            assert next(replies)[0] == "b" and asked.wait(WAIT)
        assert not list(transport.ask({"a": numbers([2])}, 0.1))
        release.set()
        assert ask(transport, "a", numbers([5])).arrays["x"] == 10
        list(transport.ask({"a": LAST, "b": LAST}, WAIT))
    assert [site.result(WAIT) for site in sites] == [None, None]


def test_a_site_that_fails_is_asked_again_when_it_is_back_and_may_leave_by_itself(network):
    def fail(request):
        raise KeyError("the responder's own")

    with network.listen() as transport:
        failed = network.join("a", fail)
        failed.add_done_callback(lambda _: network.join("a", lambda request: LAST))
        assert ask(transport, "a", numbers([1])).is_last
        assert isinstance(failed.exception(), KeyError)


def test_a_site_outlasts_the_coordinator(network):
    site = network.join("a")
    for value in (1, 2):
        with network.listen() as transport:
            assert ask(transport, "a", numbers([value])).arrays["x"] == 2 * value
    with network.listen() as transport:
        ask(transport, "a", LAST)
    assert site.result(WAIT) is None


def test_a_large_message_crosses_a_link_too_slow_for_one_call(network, monkeypatch):
    monkeypatch.setattr(client, "CALL_SECONDS", 1.5)
    values = np.concatenate([np.random.default_rng(0).random(1_000_000), np.zeros(500_000)])
    with network.listen() as transport, closing(FlakyLink(network.port, rate=5e6)) as link:
        site = network.join("a", port=link.port)
        np.testing.assert_array_equal(ask(transport, "a", numbers(values)).arrays["x"], 2 * values)
        assert len(transport._state.object_store) == 0
        ask(transport, "a", LAST)
        assert site.result(WAIT) is None


def test_a_site_outlasts_a_flaky_network(network, monkeypatch):
    monkeypatch.setattr(client, "LONGEST_PAUSE_SECONDS", 0.05)
    chance = random.Random(0)

    def cut(upwards, size):
        return chance.random() < (0.1 if size < 10_000 else 0.01)

    with network.listen() as transport, closing(FlakyLink(network.port, cut=cut)) as link:
        site = network.join("a", port=link.port)
        for size in [1] * 20 + [300_000] * 2:
            values = np.random.default_rng(link.cuts).random(size)
            assert (ask(transport, "a", numbers(values)).arrays["x"] == 2 * values).all()
        assert link.cuts > 5  # after which Flower's own SuperNode gives up
        ask(transport, "a", LAST)
        assert site.result(WAIT) is None


def test_the_coordinator_stays_until_a_site_knows_that_its_last_reply_arrived(network):
    answered = threading.Event()

    def respond(request):
        answered.set()
        return request

    def cut(upwards, size):
        return answered.is_set() and not upwards and not link.cuts

    with closing(FlakyLink(network.port, cut=cut)) as link:
        with network.listen() as transport:
            site = network.join("a", respond, port=link.port)
            ask(transport, "a", LAST)
        assert (site.result(WAIT), link.cuts) == (None, 1)


def test_a_site_gives_up_after_its_timeout(network):
    with pytest.raises(SiteError, match=r"no request came from .* for 0.2 s \(.*refused"):
        network.join("a", timeout=0.2).result(WAIT)
    with network.listen(), pytest.raises(SiteError, match=r"for 0.2 s: join again"):
        network.join("a", timeout=0.2).result(WAIT)


@pytest.mark.parametrize(("seconds", "words"), [(60, r"6\d s ahead of"), (-900, r"\d+ s behind")])
def test_a_wrong_clock_is_named(network, monkeypatch, seconds, words):
    signed = "flwr.supernode.node_auth_http_interceptor.now"
    monkeypatch.setattr(signed, lambda: datetime.now(UTC) + timedelta(seconds=seconds))
    clock = type(time)("time")
    vars(clock).update(vars(time), time=lambda: time.time() + seconds)
    monkeypatch.setattr(client, "time", clock)
    with network.listen(), pytest.raises(SiteError, match=f"clock is about {words} the coord"):
        network.join("a").result(WAIT)


@pytest.mark.parametrize("is_named", [False, True], ids=["transparent", "in https_proxy"])
def test_a_proxy_that_inspects_tls_is_named_and_is_sent_nothing(
    network, tmp_path, monkeypatch, is_named
):
    with monkeypatch.context() as patched:
        patched.setattr(certificates, "ISSUER", "Hospital firewall")
        ensure_certificate(own := tmp_path / "proxy", [LOOPBACK])
    tls, received = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(own / certificates.CERTIFICATE, own / certificates.SERVER_KEY)

    class Inspecting(socketserver.BaseRequestHandler):
        def handle(self):
            if is_named:
                assert self.request.recv(4096).startswith(b"CONNECT")
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with suppress(OSError), tls.wrap_socket(self.request, server_side=True) as opened:
                received.append(opened.recv(4096))

    with socketserver.TCPServer((LOOPBACK, 0), Inspecting) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        port = proxy.server_address[1]
        if is_named:
            monkeypatch.setenv("https_proxy", f"http://{LOOPBACK}:{port}")
            monkeypatch.setenv("no_proxy", "")
        error = network.join("a", port=None if is_named else port).exception(WAIT)
        proxy.shutdown()
    assert re.search("issued by 'CN=Hospital firewall'.* a proxy .* inspects TLS", str(error))
    assert not any(received)


def test_a_wrong_key_or_certificate_is_named(network, tmp_path):
    make_key(tmp_path / "stranger")
    ensure_certificate(tmp_path / "other", [LOOPBACK])
    with network.listen():
        with pytest.raises(SiteError, match="has not registered this site's key"):
            network.join("stranger").result(WAIT)
        with pytest.raises(SiteError, match="certificate is not the invitation's"):
            network.join("a", tls=tmp_path / "other").result(WAIT)
        with pytest.raises(SiteError, match="cannot listen on"), network.listen():
            pass
    network.keys["b"] = network.keys["a"]
    with pytest.raises(SettingError, match="'b' has the same key"), network.listen():
        pass


def test_an_expired_certificate_is_named(network, monkeypatch):
    monkeypatch.setattr(certificates, "VALID_DAYS", -0.5)
    assert ensure_certificate(network.tls, [LOOPBACK, "localhost"])
    with network.listen(), pytest.raises(SiteError, match=r"clock .* has expired"):
        network.join("a").result(WAIT)


def test_only_the_fleet_api_is_served_and_only_to_sites(network):
    trusted = ssl.create_default_context(cafile=network.tls / AUTHORITY)
    headers = {"content-type": "application/protobuf"}
    url = f"https://{LOOPBACK}:{network.port}"
    with network.listen(), httpx.Client(base_url=url, verify=trusted, headers=headers) as web:
        for path in ("control/register-node", "control/start-run", "runtime/acquire-task"):
            assert web.post(f"/v1/{path}").status_code == 403
        assert web.post("/v1/fleet/register-node").status_code == 403
        assert web.get("/docs").status_code == 403
        assert web.post("/v1/fleet/push-object", content=bytes(5_000_000)).status_code == 403
        assert web.post("/v1/fleet/pull-messages").status_code == 401


def test_flower_is_imported_in_one_file_whose_names_are_still_there():
    """If this fails after an upgrade of Flower, mend engines/flower/internals.py."""
    from fedspan.engines.flower import internals

    files = Path(internals.__file__).parents[2].rglob("*.py")
    importers = [f.name for f in files if re.search(rb"(import|from) flwr", f.read_bytes())]
    assert importers == ["internals.py"]
    app, state = internals.create_superlink()
    assert [layer.cls.__name__ for layer in app.user_middleware] == [
        "BaseHTTPMiddleware",
        "ProtobufTranslationMiddleware",
        "NodeAuthMiddleware",
    ], "Flower's middleware has changed: check that every call is still authenticated"
    run = internals.start_run(state)
    assert state.get_run_status({run})[run].status == "running"
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"


def loopback_sites(scratch, **responders):
    scratch.mkdir()
    sites = {}
    for name, responder in responders.items():
        (folder := scratch / name).mkdir()
        sites[name] = LoopbackSite(folder, folder / "key", make_key(folder / "key"), responder)
    return sites


def test_sites_on_loopback_are_restarted_and_cleaned_up(tmp_path):
    scratch, factory = tmp_path / "scratch", Factory("tests.support.responders:reporting_process")
    with loopback(loopback_sites(scratch, a=factory, b=factory), scratch) as transport:
        replies = dict(transport.ask({"a": Message({}), "b": Message({})}, WAIT))
        first, second = (replies[site].details["process"] for site in "ab")
        psutil.Process(first).kill()
        again = ask(transport, "a", Message({})).details["process"]
        assert len({os.getpid(), first, second, again}) == 4
    assert not (scratch.exists() or psutil.pid_exists(second) or psutil.pid_exists(again))


def test_a_site_that_cannot_start_is_reported_at_once(tmp_path):
    sites = loopback_sites(tmp_path / "scratch", a=Factory("no_such_module:build"))
    expected = pytest.raises(SiteError, match=r"site 'a' .* cannot import 'no_such_module:build'")
    with expected, loopback(sites, tmp_path / "scratch") as transport:
        ask(transport, "a", Message({}))
    with pytest.raises(SettingError, match="rehearse on fewer sites"):
        check_size(100_000)


def test_nothing_is_left_when_the_parent_is_killed(tmp_path):
    code = f"""
import os
from tests.engines.flower.test_transport import *
scratch = Path({str(tmp_path / "scratch")!r})
sites = loopback_sites(scratch, a=Factory("tests.support.responders:reporting_process"))
with loopback(sites, scratch) as transport:
    print(ask(transport, "a", Message({{}})).details["process"], flush=True)
    os.kill(os.getpid(), 9)
"""
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=root)
    deadline, child = time.monotonic() + WAIT, int(done.stdout)
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(child) and not (tmp_path / "scratch").exists()


def is_running(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
