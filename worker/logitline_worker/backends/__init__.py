"""Ways to run a graph. Each keeps one rule: a row's result depends only on that row's inputs."""
