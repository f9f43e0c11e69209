# One replica whose two ranks are pods on different machines; see docs/parallel.md. Beside deploy/kubernetes:
#   put the image's name and the model below, and kubectl apply -f deploy/kubernetes-group/group.yaml
#   add to the routers' config: [[replicas]] dns = "logitline-group-leader:5555"
# The label with a pod's index needs Kubernetes 1.28.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: logitline-group
spec:
  serviceName: logitline-group
  replicas: 2 # the same as --nodes
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: logitline-group}
  template:
    metadata:
      labels: {app: logitline-group}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: logitline-group}
      containers:
        # It has no probes: the ranks watch each other, all exit together, and are started again.
        - name: rank
          image: logitline
          args:
            - worker
            - $(MODEL)
            - --tensor-parallel=2
            - --nodes=2
            - --node-rank=$(INDEX)
            - --rendezvous=logitline-group-0.logitline-group:5556
            - --listen=tcp://0.0.0.0:5555
            - --threads=$(CORES)
          env:
            - name: MODEL
              value: HuggingFaceTB/SmolLM2-135M-Instruct # the routers' model
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: CORES
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            - name: LOGITLINE_WORKER_KEY
              valueFrom:
                secretKeyRef: {name: logitline, key: LOGITLINE_WORKER_KEY}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: logitline, key: HF_TOKEN, optional: true}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: logitline-group
spec:
  clusterIP: None # gives each pod its name
  publishNotReadyAddresses: true
  selector: {app: logitline-group}
---
apiVersion: v1
kind: Service
metadata:
  name: logitline-group-leader
spec:
  clusterIP: None
  selector: {app: logitline-group, apps.kubernetes.io/pod-index: "0"}
  ports:
    - {name: lines, port: 5555}
---
# Ranks neither encrypt nor authenticate, so others may reach only the port that the worker key guards.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: logitline-group
spec:
  podSelector:
    matchLabels: {app: logitline-group}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: logitline-group}
    - ports:
        - {port: 5555}
