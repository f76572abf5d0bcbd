"""Finding and settling the operations that need attention."""
