"""Real workers, real Redis and real faults. docs/faults.md says how to run them, and what they showed."""
