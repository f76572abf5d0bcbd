"""Apps in each framework, made from a table of paths. A handler adds its name to `runs`.

A name that stands twice in the table is one handler with two routes.
"""

import contextlib
import types

import django.conf
import django.core.asgi
import django.http
import django.test
import django.urls
import litestar
import quart
from fastapi import FastAPI


def fastapi_app(table, runs, **options):
    app, handlers = FastAPI(**options), {name: _recorder(name, runs) for name in table.values()}
    for path, name in table.items():
        app.post(path)(handlers[name])
    return app


def litestar_app(table, runs):
    handlers = [litestar.post(path, status_code=200)(_recorder(name, runs)) for path, name in table.items()]
    return litestar.Litestar(handlers, logging_config=None)


def quart_app(table, runs, **options):
    app, handlers = quart.Quart(__name__), {name: _recorder(name, runs) for name in table.values()}
    for path, name in table.items():
        app.add_url_rule(path, name, handlers[name], methods=["POST"], **options)
    return app


@contextlib.contextmanager
def django_app(table, runs, **settings):
    """Its paths are regular expressions."""

    async def view(request, name):
        runs.append(name)
        return django.http.HttpResponse(name)

    if not django.conf.settings.configured:
        django.conf.settings.configure(SECRET_KEY="test", LOGGING_CONFIG=None)
    urls = types.ModuleType("urls")
    urls.urlpatterns = [django.urls.re_path(f"^{path[1:]}$", view, {"name": name}) for path, name in table.items()]
    with django.test.override_settings(ROOT_URLCONF=urls, ALLOWED_HOSTS=["*"], **settings):
        yield django.core.asgi.get_asgi_application()


def hidden(app):
    """The app behind a function, where the middleware can't see what it is."""

    async def call(scope, receive, send):
        await app(scope, receive, send)

    return call


def _recorder(name, runs):
    async def handler() -> str:
        runs.append(name)
        return name

    return handler
