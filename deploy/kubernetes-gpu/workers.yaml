apiVersion: apps/v1
kind: Deployment
metadata:
  name: logitline-worker
spec:
  replicas: 2 # one for each GPU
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
          resources:
            requests: {cpu: "1", memory: 32Gi}
            limits: {cpu: "2", memory: 32Gi, nvidia.com/gpu: "1"}
