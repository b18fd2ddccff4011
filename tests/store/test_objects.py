import os
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nexus.errors import Unavailable
from nexus.store.objects import open_object_store


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def objects(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return open_object_store(None, tmp_path)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in request.getfixturevalue("s3").items():
        monkeypatch.setenv(name, value)
    return open_object_store(f"s3a://nexus/{uuid.uuid4()}", tmp_path)


@pytest.mark.parametrize("count", [1, 12])
def test_an_object_comes_back_whole_until_it_is_deleted(objects, count):
    chunks = [os.urandom(1 << 20) for _ in range(count)]

    objects.put("key", map(memoryview, chunks))

    assert b"".join(objects.get("key")) == b"".join(chunks)
    objects.delete("key")
    objects.delete("key")
    with pytest.raises(Unavailable):
        next(objects.get("key"))


def test_an_interrupted_write_leaves_no_object(objects):
    def interrupted():
        yield b"half"
        raise OSError("no space left")

    with pytest.raises(Unavailable):
        objects.put("key", interrupted())
    with pytest.raises(Unavailable):
        next(objects.get("key"))


def test_objects_are_found_and_listed_with_their_age(objects):
    objects.put("a.payload", [b"1"])
    objects.put("b.payload", [b"2"])

    listed = dict(objects.list())

    assert (objects.has("a.payload"), objects.has("c.payload")) == (True, False)
    assert listed == pytest.approx(dict.fromkeys(["a.payload", "b.payload"], time.time()), abs=600)


def test_a_store_without_bulk_deletes_has_its_objects_deleted(monkeypatch, tmp_path):
    deleted = []

    class Store(BaseHTTPRequestHandler):  # It answers any other method with 501.
        def do_DELETE(self):
            deleted.append(self.path)
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")

        open_object_store("s3://nexus/prefix", tmp_path).delete("key")
        server.shutdown()

    assert deleted == ["/nexus/prefix/key"]
