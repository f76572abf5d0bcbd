"""Applies the rules to a store, for every way in. Nothing here knows HTTP."""
