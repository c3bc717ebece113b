"""The writer against moto's S3 server, which runs in this process and listens on loopback."""

import contextlib
import io
import os
import re
import threading
import uuid
from unittest import mock

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from lightning_gather.callbacks._files import _final_write, _uploads
from tests.callbacks.models import loader, write
from tests.checks import error_of, the_same_error

s3fs = pytest.importorskip("s3fs")
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Gate:
    """Stands before the server, as a role's policy does."""

    def __init__(self, application):
        self.application, self.denies = application, lambda request: False

    def __call__(self, request, respond):
        if not self.denies(request):
            return self.application(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [DENIED]


@contextlib.contextmanager
def configured_for(endpoint):
    """Dummy credentials, and no way to any other address."""
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    options |= {"client_kwargs": {"region_name": "us-east-1"}, "default_block_size": 5 * 2**20}
    options |= {"config_kwargs": {"proxies": {}}}
    variables = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": endpoint}
    with mock.patch.dict(os.environ, variables), mock.patch.dict(fsspec.config.conf, s3=options):
        os.environ.pop("AWS_PROFILE", None)
        try:
            yield fsspec.filesystem("s3")
        finally:
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def server():
    moto_server = pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    gate = Gate(moto_server.create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, gate, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    gate.endpoint = f"http://127.0.0.1:{server.server_port}"
    with configured_for(gate.endpoint) as gate.system:
        yield gate
    server.shutdown()


class Bucket:
    def __init__(self, server):
        self.name, self._server = uuid.uuid4().hex, server
        self.call("create_bucket")
        self.call("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})

    def call(self, method, **arguments):
        return self._server.system.call_s3(method, Bucket=self.name, **arguments)

    def write(self, key, loaders, denies=lambda request: False, **options):
        with mock.patch.object(self._server, "denies", denies):
            write(f"s3://{self.name}/{key}", loaders, **options)

    def read(self, key):
        return io.BytesIO(self._server.system.cat_file(f"{self.name}/{key}"))

    def traces(self):
        """The key of each version, delete marker and open upload."""
        listed = self.call("list_object_versions") | self.call("list_multipart_uploads")
        kinds = "Versions", "DeleteMarkers", "Uploads"
        return sorted(entry["Key"] for kind in kinds for entry in listed.get(kind, []))


@pytest.fixture
def bucket(server):
    return Bucket(server)


def all_but_writing(request):
    is_abort = request["REQUEST_METHOD"] == "DELETE" and "uploadId" in request["QUERY_STRING"]
    is_write = (
        request["REQUEST_METHOD"] in ("PUT", "POST") and "delete" not in request["QUERY_STRING"]
    )
    return "HTTP_X_AMZ_COPY_SOURCE" in request or not (is_write or is_abort)


def wide(ids):
    return {"id": ids // 2, "row": ids[:, None].float().repeat(1, 2**18)}  # 1 MiB a row


def test_a_role_that_may_only_write_leaves_one_version_of_each_file(bucket):
    bucket.write("new/a.parquet", [loader(7), loader(3)], all_but_writing, keys="id")
    bucket.write("b.npy", loader(13), all_but_writing, report=wide, keys="row", id_key="id")
    assert bucket.traces() == ["b.npy", "new/a_0.parquet", "new/a_1.parquet"]
    assert pq.read_table(bucket.read("new/a_0.parquet"))["id"].to_pylist() == list(range(7))
    assert np.array_equal(np.load(bucket.read("b.npy")), wide(torch.arange(0, 13, 2))["row"])


def test_the_parts_grow_with_the_file(bucket, monkeypatch):
    monkeypatch.setattr(_uploads, "_PARTS_PER_LENGTH", 1)
    monkeypatch.setattr(_final_write, "_ROUND_BYTES", 2**20)
    sizes = []

    def note(request):
        sizes.extend(
            [int(request["CONTENT_LENGTH"])] if "partNumber" in request["QUERY_STRING"] else []
        )

    bucket.write("a.npy", loader(24), note, report=wide, keys="row")
    assert np.array_equal(np.load(bucket.read("a.npy")), wide(torch.arange(24))["row"])
    assert max(sizes) > 2**23


def write_to_a_missing_bucket(endpoint):
    with configured_for(endpoint):
        return error_of(write, "s3://mistyped/a.npy", loader(7), report=lambda ids: 1 / 0)


def test_a_missing_bucket_stops_every_rank_before_the_first_batch(ranks, server):
    errors = ranks.run(write_to_a_missing_bucket, server.endpoint)
    assert re.search("Cannot write s3://mistyped.*not exist", the_same_error(errors, OSError))
    cached = error_of(
        write, "simplecache::s3://mistyped/a.npy", loader(7), report=lambda ids: 1 / 0
    )
    assert "bucket does not exist" in str(cached)
    assert "mistyped" not in server.system.ls("", refresh=True)


def test_a_role_that_may_not_write_is_refused_before_the_first_batch(bucket):
    with pytest.raises(OSError, match=r"Cannot write s3://.*Access Denied"):
        bucket.write(
            "a.npy", loader(7), lambda x: x["REQUEST_METHOD"] == "PUT", report=lambda ids: 1 / 0
        )
    assert bucket.traces() == []


def test_a_failed_write_leaves_the_earlier_object_and_nothing_else(bucket):
    bucket.write("a.npy", loader(2), keys="id")
    with pytest.raises(OSError, match="Access Denied"):
        bucket.write(
            "a.npy",
            loader(24),
            lambda x: "partNumber=2" in x["QUERY_STRING"],
            report=wide,
            keys="row",
        )
    assert (bucket.traces(), np.load(bucket.read("a.npy")).tolist()) == (["a.npy"], [0, 1])


def test_after_a_failed_commit_the_error_leads_to_the_result(bucket):
    def completing(request):
        return request["REQUEST_METHOD"] == "POST" and "uploadId" in request["QUERY_STRING"]

    error = error_of(bucket.write, "a.npy", loader(7), completing, keys="id")
    upload = {"Key": "a.npy", "UploadId": re.search(r"multipart upload (\S+),", str(error))[1]}
    listed = bucket.call("list_parts", **upload)["Parts"]
    parts = [{name: part[name] for name in ("PartNumber", "ETag")} for part in listed]
    bucket.call("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
    assert np.load(bucket.read("a.npy")).tolist() == list(range(7))
