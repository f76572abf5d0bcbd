"""`idempotency gateway`. This module imports with click alone, so that the other commands need no `gateway` extra."""

import logging
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import click

from idempotency._core.errors import missing_extra


@click.command()
@click.option("--upstream", metavar="URL", help="The service for every path that the file gives to no other.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TOML file of upstreams, policies and other settings.",
)
@click.option("--store", metavar="URL", envvar="IDEMPOTENCY_STORE", show_envvar=True, help="Where records are kept.")
@click.option("--prefix", envvar="IDEMPOTENCY_PREFIX", show_envvar=True, help="The store's prefix for this service.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(1, 65535), metavar="N", help="The port to listen on.  [default: 8080]")
def gateway(
    upstream: str | None, config: Path | None, store: str | None, prefix: str | None, host: str | None, port: int | None
) -> None:
    """Protect services in any language, as a reverse proxy.

    Options and environment variables win over the file. To encrypt records, set IDEMPOTENCY_ENCRYPTION_KEYS to
    keys separated by commas, the newest first.
    """
    if not all(map(find_spec, ("aiohttp", "uvicorn", "prometheus_client"))):
        raise click.UsageError(str(missing_extra("gateway")))

    import uvicorn

    from idempotency._gateway.app import Gateway
    from idempotency._gateway.config import ConfigError, load

    keys = [key.strip() for key in os.environ.get("IDEMPOTENCY_ENCRYPTION_KEYS", "").split(",") if key.strip()]
    try:
        loaded = load(config, upstream=upstream, store=store, prefix=prefix, host=host, port=port)
        app = Gateway(loaded, keys)
    except (ConfigError, ImportError) as error:
        raise click.UsageError(str(error)) from None

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    # WebSockets are off on purpose, so uvicorn's advice to install a library for them would mislead.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "No supported WebSocket" not in str(record.msg))
    for path, target in loaded.upstreams.items():
        logging.getLogger("idempotency.gateway").info("Forwarding %s to %s", path or "/", target.url)
    # uvicorn raises the signal again once it has drained, which would make a clean stop look like a kill.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    uvicorn.run(
        app,
        host=loaded.settings.host,
        port=loaded.settings.port,
        workers=1,  # Or uvicorn would read WEB_CONCURRENCY.
        http="h11",  # One parser, whatever else is installed: the checks on paths and headers count on it.
        ws="none",
        lifespan="on",
        proxy_headers=False,
        server_header=False,
        date_header=False,
        access_log=False,  # It would log query strings, which may hold credentials.
        log_config=None,
        timeout_keep_alive=75,  # Longer than load balancers usually keep an idle connection, so they close first.
        timeout_graceful_shutdown=loaded.settings.shutdown_timeout,
    )
