"""The lines that routers and engines exchange, and the transports that carry them."""
