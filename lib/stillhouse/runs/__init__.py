"""A run: its place in the store, its resolved inputs and the record that ties it to them."""
