"""The same work as Stillhouse does, in TRL and in plain transformers. Each runs as a command of its own."""
