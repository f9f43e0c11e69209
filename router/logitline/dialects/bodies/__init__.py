"""From a body's bytes to a schema, within the limits."""
