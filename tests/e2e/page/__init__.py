"""The page, before a real router on fake engines. A package, so that its files share one browser."""
