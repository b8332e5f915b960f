"""A user's table: its adapter, schema, outcome, encoded columns and row hashes."""
