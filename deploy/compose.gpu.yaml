# docker compose -f compose.yaml -f compose.gpu.yaml up
# One worker on one GPU. This has never been run on a GPU.
services:
  worker:
    image: logitline:cuda # or `up` would take the CPU worker's image, if that has been built
    pull_policy: build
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
