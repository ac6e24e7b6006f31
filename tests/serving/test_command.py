import signal
import socket
from urllib.parse import urlsplit

import pytest
from rigs.faults import figures, serve
from rigs.models import KEY, noise, untrained
from rigs.traffic import client_for, encoded, serving

import keyfold as kf


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_finishes_the_request_in_flight(tmp_path, stop):
    kf.save(untrained(), tmp_path / "model")
    KEY.save(tmp_path / "model.key")
    file = encoded(noise(1)[0])
    head = (
        f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(file)}\r\n\r\n"
    )
    with serve(tmp_path, "model") as (server, url):
        address = urlsplit(url).hostname, urlsplit(url).port
        assert address[0] == "127.0.0.1"
        with client_for(url) as client, socket.create_connection(address, 60) as connection:
            assert client.get("/v1/metadata").json()["rate_limit"] == 100
            connection.sendall(head.encode())
            assert b" 100 " in connection.recv(4096)
            server.signal(stop)
            with pytest.raises(ConnectionError):
                while True:
                    socket.create_connection(address, 60).close()
            connection.sendall(file)
            reply = connection.makefile("rb").read()
        server.process.join(60)
    assert b" 200 " in reply and b'"label":"class ' in reply and b"scores" not in reply
    assert server.status == 0 and "Traceback" not in server.output


def test_mistakes_end_in_a_line(keyfold, monkeypatch):
    monkeypatch.delenv("KEYFOLD_TOKEN", raising=False)
    kf.save(untrained(), "model")
    mistakes = {"--host 192.0.2.1": "KEYFOLD_TOKEN", "--rate-limit -1": "rate_limit", "--port 0": "needs its key"}
    for options, reason in mistakes.items():
        finished = keyfold("serve", "model", *options.split())
        assert finished.status == 2 and reason in finished.err and not finished.out


def test_a_server_is_audited_as_an_outsider_would(keyfold, trained, tmp_path):
    options = "sample --threat linf:0.3 --effort quick --limit 12 --attackers white_box,score_queries,label_queries"
    with serving(trained("plain")) as client:
        finished = keyfold("audit", client.base_url, *options.split())
    assert finished.status == 0, finished.err
    report = figures(tmp_path / "audit/report.json")
    assert report["robust_accuracy"]["label_queries"] < report["clean_accuracy"]
    assert {"white_box", "score_queries"} <= set(report["not_run"])
