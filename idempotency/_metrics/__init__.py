"""The Prometheus gauges that are read from the store. `idempotency.prometheus` is their public face."""
