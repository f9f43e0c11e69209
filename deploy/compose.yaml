# docker compose up --scale worker=3
name: logitline

x-common: &common
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  volumes:
    - cache:/cache

services:
  router:
    <<: *common
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --config=/etc/logitline/logitline.toml
      - --host=0.0.0.0
      - --port=8000
    environment:
      - HF_TOKEN
      - LOGITLINE_API_KEY
      - LOGITLINE_ADMIN_KEY
      - LOGITLINE_WORKER_KEY
    configs:
      - source: router
        target: /etc/logitline/logitline.toml
    ports:
      - 127.0.0.1:8000:8000
    stop_grace_period: 70s

  worker:
    <<: *common
    command:
      - worker
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --listen=tcp://0.0.0.0:5555
      # Workers times threads must not be more than the host has cores.
      - --threads=${WORKER_THREADS:-1}
      # The port is not published. Setting LOGITLINE_WORKER_KEY secures it within the network too.
      - --allow-unauthenticated
    environment:
      - HF_TOKEN
      - LOGITLINE_WORKER_KEY
    healthcheck:
      test: [CMD, logitline, status, "tcp://127.0.0.1:5555"]
      interval: 30s
      timeout: 15s
      start_period: 10m

configs:
  router:
    file: compose.toml

volumes:
  cache:
