apiVersion: v1
kind: ConfigMap
metadata:
  name: logitline
data:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # Routers follow edits of this file without a restart.
  logitline.toml: |
    [[replicas]]
    dns = "logitline-workers:5555"
