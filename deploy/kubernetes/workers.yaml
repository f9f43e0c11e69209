apiVersion: apps/v1
kind: Deployment
metadata:
  name: logitline-worker
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  minReadySeconds: 30 # so that routers find a new worker before an old one goes
  selector:
    matchLabels: {app: logitline-worker}
  template:
    metadata:
      labels: {app: logitline-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: logitline-worker}
      containers:
        - name: worker
          image: logitline
          args: [worker, $(MODEL), "--listen=tcp://0.0.0.0:5555", --threads=$(CORES)]
          env:
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: logitline, key: model}
            - name: CORES
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            - name: LOGITLINE_WORKER_KEY
              valueFrom:
                secretKeyRef: {name: logitline, key: LOGITLINE_WORKER_KEY}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: logitline, key: HF_TOKEN, optional: true}
          ports:
            - {name: lines, containerPort: 5555}
          # The port opens before the model has loaded. `logitline status` waits for READY, which
          # comes between two steps, so it also finds a worker that is stuck.
          startupProbe:
            exec:
              command: [logitline, status, "tcp://127.0.0.1:5555"]
            timeoutSeconds: 15
            failureThreshold: 180
          readinessProbe:
            tcpSocket: {port: lines}
          livenessProbe:
            exec:
              command: [logitline, status, "tcp://127.0.0.1:5555"]
            periodSeconds: 60
            timeoutSeconds: 15
            failureThreshold: 5
          # Whole cores, with requests equal to limits, are what the static CPU manager reserves.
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
  name: logitline-workers
spec:
  clusterIP: None # the name resolves to every worker, and routers do the balancing
  selector: {app: logitline-worker}
  ports:
    - {name: lines, port: 5555, targetPort: lines}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: logitline-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: logitline-worker}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: logitline-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: logitline-worker}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 75}
  behavior:
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
