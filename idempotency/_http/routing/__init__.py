"""Which policy a request gets."""
