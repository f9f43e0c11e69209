"""The step. The worker is the only owner of the scheduler's state, and the runner of the model."""
