apiVersion: apps/v1
kind: Deployment
metadata:
  name: logitline-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: logitline-router}
  template:
    metadata:
      labels: {app: logitline-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      terminationGracePeriodSeconds: 75 # the preStop sleep, then drain_seconds
      containers:
        - name: router
          image: logitline
          args: [serve, $(MODEL), --config=/etc/logitline/logitline.toml, --host=0.0.0.0, --port=8000]
          env:
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: logitline, key: model}
          envFrom:
            - secretRef: {name: logitline}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # Not /health: a router without workers gains nothing from a restart.
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 10
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # until the Service has stopped sending connections here
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: config, mountPath: /etc/logitline, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: config
          configMap: {name: logitline}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: logitline
spec:
  selector: {app: logitline-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: logitline-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: logitline-router}
