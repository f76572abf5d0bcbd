"""Taking a step: `call` checks what the handler asked for, `flow` does it, and `visit` keeps the record in line."""
