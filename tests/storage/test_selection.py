from contextlib import closing

import pytest

from baton.errors import SetupError
from baton.storage import selection
from baton.storage.selection import check_store, open_store, shown_path
from tests.storage.values import works


@pytest.mark.parametrize(
    ("backend", "path"),
    [
        ("file", "redis://:sesame@127.0.0.1"),
        ("redis", None),
        ("redis", "/a/folder"),
        ("redis", "redis://:sesame@127.0.0.1:port"),
        ("redis", "redis://127.0.0.1/first"),
        ("redis", "unix://"),
        ("mooncake", "mooncake://127.0.0.1"),
        ("mooncake", "mooncake://:sesame@127.0.0.1:50051"),
        ("mooncake", "redis://127.0.0.1:6379"),
    ],
)
def test_a_path_of_the_wrong_form(backend, path):
    with pytest.raises(SetupError, match="--hicache-storage-path") as caught:
        check_store(backend, path)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("backend", "path"),
    [
        ("redis", "redis://127.0.0.1"),
        ("redis", "rediss://me:sesame@[::1]:6380/2?ssl_cert_reqs=required"),
        ("redis", "unix:///a/socket?db=1"),
        ("mooncake", "mooncake://[::1]:50051"),
    ],
)
def test_a_good_url_needs_only_its_extra(backend, path, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match=rf'pip install "\.\[{backend}\]"'):
        check_store(backend, path)


@pytest.mark.parametrize("option", ["colour=blue", "socket_timeout=soon"])
def test_a_redis_option_that_is_not_understood(option, tmp_path):
    with pytest.raises(SetupError, match="refuses an option"):
        open_store("redis", f"unix://{tmp_path}/socket?{option}", None, "127.0.0.1")


def test_the_default_folder_is_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with closing(open_store("file", None, None, "127.0.0.1")) as store:
        assert works(store)
    assert len(list(tmp_path.glob("baton/kv/baton-v1/*.kv"))) == 1


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        (None, None),
        ("/a/folder@2", "/a/folder@2"),
        ("redis://me:ses@me@127.0.0.1:6379/1", "redis://127.0.0.1:6379/1"),
        ("unix:///a/socket?password=sesame", "unix:///a/socket"),
        ("redis://:ses?me@127.0.0.1", "redis://..."),
    ],
)
def test_a_shown_path_has_no_password(path, shown):
    assert shown_path(path) == shown
