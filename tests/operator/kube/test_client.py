"""The client and the reflector, against a server on loopback that answers as the test says."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from hypothesis import given
from hypothesis import strategies as st

from autostage.operator.__main__ import running
from autostage.operator.kube import client as client_module
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import ApiError, Client
from autostage.operator.kube.json_stream import lines, list_parts
from autostage.operator.kube.reflector import Reflector
from tests.operator.fixtures import node


@asynccontextmanager
async def served(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with Server(app, host="127.0.0.1") as server, aiohttp.ClientSession() as session:
        host = f"http://127.0.0.1:{server.port}"
        yield Client(session, SimpleNamespace(host=host, get_api_key_with_prefix=lambda name: None))


def post(codes, calls=1, retry_after=None):
    """Returns what each call ended with, and when the server was asked."""
    answers, times = iter(codes), []

    async def handler(request):
        times.append(time.monotonic())
        headers = {"Retry-After": retry_after} if retry_after else {}
        return web.json_response({"message": "text"}, status=next(answers), headers=headers)

    async def one(client):
        try:
            return await client.request("POST", "/things", {}) and 200
        except ApiError as error:
            return error.code

    async def scenario():
        async with served(handler) as client:
            return [await one(client) for _ in range(calls)]

    return asyncio.run(scenario()), times


@pytest.mark.parametrize(
    ("codes", "end"),
    [([500, 502, 429, 200], 200), ([503] * 4, 503), ([403], 403), ([409], 409), ([504, 422], 422)],
)
def test_passing_errors_are_retried_a_few_times_and_no_others(codes, end, monkeypatch):
    monkeypatch.setattr(client_module, "_RETRY_SECONDS", (0.001,) * 3)
    ends, times = post(codes)
    assert (ends, len(times)) == ([end], len(codes))


def test_retry_after_is_waited_for():
    ends, (first, second) = post([429, 200], retry_after="1")
    assert ends == [200] and second - first >= 1


def test_a_long_retry_after_holds_no_worker_and_outlasts_its_call():
    ends, times = post([503], calls=2, retry_after="120")
    assert (ends, len(times)) == ([503, 429], 1)


def test_the_cache_follows_a_restore_without_waiting_for_a_resync():
    def listing(name, version):
        item = node(name)
        item["metadata"]["resourceVersion"] = version
        return {"metadata": {"resourceVersion": version}, "items": [item]}

    state, store = listing("before", "900"), Cache().nodes

    async def handler(request):
        if "watch" in request.query:  # The API server stops, and comes back with the older data.
            state.update(listing("restored", "7"))
            return web.Response()
        return web.json_response(state)

    async def scenario():
        async with served(handler) as client, asyncio.timeout(30):
            await (reflector := Reflector(client, store)).sync()
            assert store.get(("", "before"))
            async with running(reflector.follow(resync_seconds=3600)):
                while not store.get(("", "restored")):
                    await asyncio.sleep(0.01)
        assert not store.get(("", "before"))

    asyncio.run(scenario())


def test_what_is_written_during_a_list_outlasts_it():
    def version(name, number):
        item = node(name)
        item["metadata"]["resourceVersion"] = str(number)
        return item

    store = Cache().nodes
    with store.listing() as listing:
        store.put(version("edited", 11))
        store.put(version("added", 12))
        store.drop(version("deleted", 13))
        for name in ("edited", "deleted"):
            store.add(listing, version(name, 5))
        listing.version = 10
        store.commit(listing)
    kept = {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in store.all()}
    assert kept == {"edited": "11", "added": "12"}


class Chunks:
    def __init__(self, text, size):
        data = text.encode()
        self._chunks = (data[at : at + size] for at in range(0, len(data), size))

    async def readany(self):
        return next(self._chunks, b"")

    async def iter_any(self):
        for chunk in self._chunks:
            yield chunk


def parsed(parser, text, size):
    async def collect():
        return [part async for part in parser(Chunks(text, size))]

    return asyncio.run(collect())


TEXT = st.text('{}[]",:\\ \né😀a', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(), lambda one: st.lists(one) | st.dictionaries(TEXT, one), max_leaves=4
)


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=3), st.integers(1, 40), st.booleans())
def test_streams_parse_as_whole_texts_do_however_they_are_cut(items, size, sort):
    """A custom resource's list has its keys sorted, and so its metadata last."""
    rest = {"metadata": {"items": []}, "kind": "List"}
    text = json.dumps(rest | {"items": items}, ensure_ascii=False, sort_keys=sort)
    assert parsed(list_parts, text, size) == [*({"items": [item]} for item in items), rest | {"items": []}]
    with pytest.raises(aiohttp.ClientError):
        parsed(list_parts, text[: len(text) - min(size, len(text))], size)
    events = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in items)
    assert parsed(lines, events, size) == items
