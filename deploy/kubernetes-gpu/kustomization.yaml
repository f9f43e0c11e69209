# kubectl apply -k deploy/kubernetes-gpu
# Each worker gets one GPU. This has never been run on a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - path: workers.yaml
  # A worker spins on one core while it waits for its GPU, so its CPU use does not tell its load.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: logitline-worker}
