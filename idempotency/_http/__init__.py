"""A request's way through: `routing` picks its policy, `request` reads it, `exchange` runs it, `response` answers."""
