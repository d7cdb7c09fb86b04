"""The kinds of storage that people have, each with a way to make its calls fail. The remote ones keep real files."""

import builtins
import errno
import fcntl
import io
import logging
import os
import stat
import threading
from contextlib import contextmanager, nullcontext
from datetime import datetime

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import infer_storage_options


class Faults:
    """Counts calls, and picks those that fail: one, or all from that one on."""

    def __init__(self):
        self.calls = []
        self._at = None
        self._lasts = False
        self._lock = threading.Lock()

    def strikes(self, call):
        with self._lock:
            self.calls.append(call)
            return self._at is not None and (
                len(self.calls) == self._at or (self._lasts and len(self.calls) > self._at)
            )

    @contextmanager
    def at(self, call, lasts=False):
        self.calls = []
        self._at = call
        self._lasts = lasts
        try:
            yield
        finally:
            self._at = None


@contextmanager
def failing_disk(folder):
    """Every call that touches the folder, or a descriptor, can fail with EIO."""
    faults = Faults()

    def wrap(name, original):
        def wrapped(*args, **kwargs):
            ours = isinstance(args[0], int) or any(
                isinstance(a, str) and a.startswith((folder, "/dev/fd")) for a in args
            )
            if ours and faults.strikes(name):
                raise OSError(errno.EIO, "the storage has failed")
            return original(*args, **kwargs)

        return wrapped

    names = "stat lstat scandir listdir open mkdir replace unlink rmdir fsync symlink readlink pread"
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(builtins, "open"), (fcntl, "lockf"), *((os, name) for name in names.split())]:
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield faults


@contextmanager
def mounted_bucket():
    """As under gcsfuse, no folder can be renamed."""
    replace = os.replace

    def files_only(source, target):
        if stat.S_ISDIR(os.lstat(source).st_mode):
            raise OSError(errno.EMFILE, "Too many open files")
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", files_only)
        yield


class Hadoop(fsspec.AbstractFileSystem):
    """A file shows as it grows and has no `commit`, a rename replaces nothing, and the URL must name the host."""

    protocol = "hadoop"
    root_marker = "/"

    def __init__(self, host=None, **options):
        super().__init__(**options)
        if host != "namenode":
            raise ConnectionError(f"There is no host {host}.")

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": infer_storage_options(path).get("host")}

    def info(self, path, **_):
        found = os.stat(path := self._strip_protocol(path))
        return {"name": path, "size": found.st_size, "type": "directory" if stat.S_ISDIR(found.st_mode) else "file"}

    def ls(self, path, detail=False, **_):
        path = self._strip_protocol(path)
        paths = [path] if self.info(path)["type"] == "file" else [f"{path}/{name}" for name in os.listdir(path)]
        return list(map(self.info, paths)) if detail else paths

    def modified(self, path):
        return datetime.fromtimestamp(os.stat(path).st_mtime)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rm_file(self, path):
        os.unlink(path)

    def rmdir(self, path):
        os.rmdir(path)

    def mv(self, source, target):
        if os.path.basename(target) in os.listdir(os.path.dirname(target)):
            raise FileExistsError(target)
        os.replace(source, target)

    def _open(self, path, mode="rb", **_):
        return open(path, mode)

    def cat_file(self, path, start, end):
        with open(path, "rb") as file:
            return os.pread(file.fileno(), end - start, start)


class Blob(AbstractBufferedFile):
    def _initiate_upload(self):
        self.staged = b""

    def _upload_chunk(self, final=False):
        self.staged += self.buffer.getvalue()
        if final:
            self.fs.request("publish")
            self.fs.blobs[self.path] = self.staged, datetime.now()


class Azure(fsspec.AbstractFileSystem):
    """As in adlfs, closing a file publishes it whatever `autocommit` is, and `discard` does nothing."""

    protocol = "azure"
    async_impl = True
    blobs = {}
    faults = Faults()

    def request(self, name):
        if self.faults.strikes(name):
            raise OSError(errno.EIO, "the storage has failed")

    def ls(self, path, detail=False, **_):
        self.request("list")
        path = self._strip_protocol(path)
        names = {
            f"{path}/{name[len(path) + 1 :].split('/')[0]}" for name in list(self.blobs) if name.startswith(f"{path}/")
        }
        if not names and path not in self.blobs:
            raise FileNotFoundError(path)
        return [self._describe(name) if detail else name for name in names or [path]]

    def _describe(self, path):
        found = self.blobs.get(path)
        return {"name": path, "type": "file" if found else "directory", "size": len(found[0]) if found else 0}

    def info(self, path, **_):
        self.ls(path)
        return self._describe(self._strip_protocol(path))

    def modified(self, path):
        self.request("head")
        return self.blobs[path][1]

    def cp_file(self, source, target):
        self.request("copy")
        self.blobs[target] = self.blobs[source]

    def rm_file(self, path):
        self.request("delete")
        if self.blobs.pop(path, None) is None:
            raise FileNotFoundError(path)

    def _open(self, path, mode="rb", **_):
        self.request("open")
        if "w" in mode:
            return Blob(self, path, mode)
        if path not in self.blobs:
            raise FileNotFoundError(path)
        return io.BytesIO(self.blobs[path][0])


fsspec.register_implementation("hadoop", Hadoop, clobber=True)
fsspec.register_implementation("azure", Azure, clobber=True)


@contextmanager
def s3_on_loopback():
    """Yields a bucket's URL, and faults that answer a request with 403."""
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.moto_server.werkzeug_app")
    from werkzeug.serving import make_server

    faults = Faults()
    app = moto.DomainDispatcherApplication(moto.create_backend_app)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)

    def front(request, respond):
        if not faults.strikes(f"{request['REQUEST_METHOD']} {request['PATH_INFO']}"):
            return app(request, respond)
        respond("403 Forbidden", [("Content-Length", "0")])
        return [b""]

    server = make_server("127.0.0.1", 0, front, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        fsspec.filesystem("s3").mkdir(bucket := f"bucket-{server.server_port}")
        try:
            yield f"s3://{bucket}", faults
        finally:
            server.shutdown()


@contextmanager
def storage(name):
    """Yields a folder on that storage, and its faults."""
    folder = os.path.abspath("storage")
    if name == "s3":
        with s3_on_loopback() as found:
            yield found
    elif name == "azure":
        Azure.blobs.clear()
        yield "azure://container", Azure.faults
    else:
        with mounted_bucket() if name == "gcsfuse" else nullcontext(), failing_disk(folder) as faults:
            yield f"hadoop://namenode{folder}" if name == "hdfs" else folder, faults
