"""A small payments API that shows the middleware at work. See docs/demo.md."""
