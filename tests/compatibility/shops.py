"""One shop in Django and in Quart. The Host header picks the framework."""

import asyncio
import os
from collections import defaultdict

import django.conf
import django.core.asgi
import quart
from django.http import HttpResponse, HttpResponsePermanentRedirect, JsonResponse
from django.urls import path

from idempotency import IdempotencyMiddleware, Policy, open_store

LEASE = 1.5
effects = defaultdict(list)
options = {"store": open_store(os.environ["STORE"], timeout=20), "policy": Policy(lease=LEASE, wait=30)}


def effects_of(request):
    return effects[request.headers["Idempotency-Key"]]


async def slowly(request):
    effects_of(request).append("began")
    await asyncio.sleep(LEASE + 0.7)
    effects_of(request).append("finished")


def django_pay(request):
    effects_of(request).append("paid")
    return HttpResponse(status=201)


def django_act(request):
    effects_of(request).append("acted")
    return HttpResponsePermanentRedirect("/act/")


async def django_slow(request):
    await slowly(request)
    return HttpResponse()


urlpatterns = [
    path("pay/", django_pay),
    path("act", django_act),
    path("act/", django_act),
    path("slow/", django_slow),
    path("effects/", lambda request: JsonResponse(effects_of(request), safe=False)),
]
django.conf.settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["django"],
    SECRET_KEY="test",
    SECURE_SSL_REDIRECT=True,
    MIDDLEWARE=["django.middleware.security.SecurityMiddleware", "django.middleware.common.CommonMiddleware"],
)

quart_app = quart.Quart(__name__)


@quart_app.post("/pay/")
async def quart_pay():
    effects_of(quart.request).append("paid")
    return "", 201


@quart_app.post("/act")
@quart_app.post("/act/")
async def quart_act():
    effects_of(quart.request).append("acted")
    return quart.redirect("/act/", 308)


@quart_app.post("/slow/")
async def quart_slow():
    await slowly(quart.request)
    return ""


@quart_app.get("/effects/")
async def quart_effects():
    return effects_of(quart.request)


quart_app.asgi_app = IdempotencyMiddleware(quart_app.asgi_app, **options)
django_app = IdempotencyMiddleware(django.core.asgi.get_asgi_application(), **options)


async def app(scope, receive, send):
    await (django_app if (b"host", b"django") in scope.get("headers", ()) else quart_app)(scope, receive, send)
