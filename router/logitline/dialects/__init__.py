"""Each dialect reads a body into the internal request and renders its events. There is no HTTP here."""
