"""The engine that runs a model: scheduler, KV cache, model code, kernels and sampling."""
