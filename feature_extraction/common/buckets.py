"""Paths in Google Cloud Storage, which has no folders, no renaming and no locks."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from etils.epath import gpath

from feature_extraction.common.errors import InputError, first_line


class BucketPath(gpath.PosixGPath):
    """A `gs://` path whose answers are never stale, and whose faults are OSErrors that name it.

    epath's own keeps listings for good, so it misses other processes' writes, and it deletes by
    pattern, so `a[1]` would delete `a1`.
    """

    def check_bucket(self) -> None:
        """Refuses a missing bucket. It lists objects, as a user may not see the bucket itself."""
        bucket, _, name = str(self).removeprefix("gs://").partition("/")
        try:
            with self._client() as client:
                client.ls(bucket, prefix=f"{name}/" if name else "", max_results=1)
        except FileNotFoundError:
            raise InputError(f"There is no bucket {bucket} for {self}. Create it first.") from None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since a folder appears with its first file."""

    def iterdir(self) -> Iterator[Any]:
        with self._client() as client:
            return iter(self._below(client.ls(str(self))))

    def files(self) -> list[Any]:
        """Returns every file at any depth, from one listing."""
        with self._client() as client:
            return self._below(client.find(str(self)))

    def open(self, mode: str = "r", **options: Any) -> Any:
        with self._client() as client:
            return client.open(str(self), mode, **options)

    def read_bytes(self) -> bytes:
        """Makes one request, so a file that is being replaced comes as all old or all new."""
        with self._client() as client:
            return client.cat_file(str(self))

    def write_bytes(self, data: bytes) -> int:
        with self._client() as client, client.open(str(self), "wb") as file:
            try:
                return file.write(data)
            except BaseException:
                file.closed = True  # Closing would publish the part that was written.
                raise

    def unlink(self, missing_ok: bool = False) -> None:
        """Deletes the file. A missing one is no fault, since a retried request finds it gone."""
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            client.rm_file(str(self))

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            return client.info(str(self))["type"]
        return None

    def _below(self, names: list[str]) -> list[Any]:
        # The Cloud Console and gcsfuse mark a folder with an empty object, which is listed too.
        paths = (type(self)(f"gs://{name}") for name in names if not name.endswith("/"))
        return [path for path in paths if path != self]

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """Yields the file system, and turns its faults into OSErrors that name this path."""
        try:
            yield _file_system()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self} does not exist.") from error
        except Exception as error:  # gcsfs, aiohttp and google-auth share no narrower class.
            if getattr(error, "code", None) == 401 or str(error).startswith("Forbidden"):
                reason = " ".join(str(error).split()).rstrip(".")
                raise PermissionError(
                    f"Access to {self} was refused ({reason}). Check the bucket's permissions, "
                    "or sign in with: gcloud auth application-default login"
                ) from error
            raise OSError(f"The request for {self} failed: {first_line(error)}.") from error


@functools.cache
def _file_system() -> Any:
    # The import is slow. The package's default class adds a second, gRPC client.
    from gcsfs.core import GCSFileSystem

    # gcsfs logs a traceback for each fault that it then raises.
    logging.getLogger("gcsfs").addFilter(lambda record: record.funcName != "retry_request")
    return GCSFileSystem(use_listings_cache=False)
