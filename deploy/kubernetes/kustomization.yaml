# kubectl create secret generic logitline --from-literal=LOGITLINE_WORKER_KEY=... \
#   --from-literal=LOGITLINE_API_KEY=... --from-literal=LOGITLINE_ADMIN_KEY=...
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - config.yaml
  - routers.yaml
  - workers.yaml
# Pods read the model only when they start. With its name in their template, an edit replaces them.
replacements:
  - source: {kind: ConfigMap, name: logitline, fieldPath: data.model}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.metadata.annotations.model]
        options: {create: true}
images:
  - name: logitline
    newName: logitline # where you pushed the image
    newTag: 0.1.0
