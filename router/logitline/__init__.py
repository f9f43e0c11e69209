"""The public face of logitline: command line, HTTP APIs, fleet and the offline Engine."""
