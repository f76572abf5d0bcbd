"""Recovery over HTTP: `sender` puts a kept request through the app, and `errand` lets the app recognise it."""
