apiVersion: apps/v1
kind: Deployment
metadata:
  name: logitline-worker
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0} # there may be no spare GPU
  selector:
    matchLabels: {app: logitline-worker}
  template:
    spec:
      containers:
        - name: worker
          image: logitline:cuda # built with --build-arg DEVICE=cuda
          args: [worker, $(MODEL), "--listen=tcp://0.0.0.0:5555", --device=cuda]
          # One thread drives the GPU, so the autoscaler reads a busy core as a busy worker.
          resources:
            requests: {cpu: "1", memory: 32Gi}
            limits: {cpu: "2", memory: 32Gi, nvidia.com/gpu: "1"}
