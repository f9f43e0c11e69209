"""SGLang's /generate, which is also Engine.generate."""
