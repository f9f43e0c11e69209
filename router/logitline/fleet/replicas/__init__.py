"""Keeps the wanted replicas running and connected."""
