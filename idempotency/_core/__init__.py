"""The record and the rules about it, as pure functions. Nothing here does I/O."""
