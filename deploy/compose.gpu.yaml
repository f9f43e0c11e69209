# docker compose -f compose.yaml -f compose.gpu.yaml up
# One worker on one GPU. This has never been run on a GPU.
services:
  worker:
    build:
      args:
        DEVICE: cuda
    command:
      - worker
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --listen=tcp://0.0.0.0:5555
      - --device=cuda
      - --allow-unauthenticated
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]
