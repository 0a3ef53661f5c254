"""Shards' HTTP servers in this process, on loopback, over stores that a test fills itself."""

import html
import re
from contextlib import ExitStack, closing

import httpx

from stepwatch.http.app import listen, make_app, serving
from stepwatch.http.tokens import Tokens
from stepwatch.queries.guard import Limits
from stepwatch.server.fleet import join_fleet
from stepwatch.settings import load
from stepwatch.web.api.alerts import alert_routes
from stepwatch.web.api.query import query_routes
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from tests.support.programs import free_port


class Servers:
    def __init__(self, stores, folder, **settings):
        self.stores, self._folder, self._settings = stores, folder, settings
        self._addresses = [f"127.0.0.1:{free_port()}" for _ in stores]
        self.urls = [f"http://{address}" for address in self._addresses]
        self.ingests = [Ingest({}, 0, None) for _ in stores]
        self._running = {}
        self.web = httpx.Client(trust_env=False, timeout=60)

    def start(self, number, syncs=True, **changes):
        """Or starts it again."""
        self.stop(number)
        store, data = self.stores[number], self._folder / f"server-{number}"
        data.mkdir(exist_ok=True)
        place = {"shards": len(self.urls), "shard": number, "shard_urls": self.urls}
        settings = load(**place | {"data": data} | self._settings | changes)
        fleet, routers = join_fleet(settings, store, lambda: self.ingests[number])
        limits, tokens = Limits.of(settings), Tokens(settings)
        login = tokens if tokens.required else None
        pages = Pages(store, limits, lambda: self.ingests[number], login, fleet=fleet)
        routers += [query_routes(store, limits), alert_routes(store, settings.alerts)]
        app = make_app(settings, [*routers, dashboard_routes(pages)], lambda: None)
        stack = self._running[number] = ExitStack()
        stack.enter_context(serving(app, stack.enter_context(listen(self._addresses[number]))))
        if fleet and syncs:
            stack.enter_context(fleet.running())

    def stop(self, number):
        self._running.pop(number, ExitStack()).close()

    def hang(self, number):
        """Its port takes connections, and nothing answers them."""
        self.stop(number)
        stack = self._running[number] = ExitStack()
        stack.enter_context(closing(listen(self._addresses[number])))

    def has_snapshot(self, number, of):
        return (self._folder / f"server-{number}" / "shards" / f"shard-{of}.arrows").exists()

    def get(self, number, path, status=200, **request):
        answer = self.web.get(self.urls[number] + path, **request)
        assert answer.status_code == status, answer.text
        return answer

    def post(self, number, path, status=200, **request):
        answer = self.web.post(self.urls[number] + path, **request)
        assert answer.status_code == status, answer.text
        return answer

    def read(self, number, path, status=200, **request):
        """A page's words, below its header."""
        return as_text(self.get(number, path, status, **request).text.partition("<main")[2])

    def close(self):
        self.web.close()
        for number in list(self._running):
            self.stop(number)


def as_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
