# kubectl apply -k deploy/kubernetes-gpu
# Each worker gets one GPU. This has never been run on a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - path: workers.yaml
