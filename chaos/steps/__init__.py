"""The chaos run with steps: checkouts that must finish with no operator, even when their client never retries."""
