apiVersion: apps/v1
kind: Deployment
metadata: {name: facedex-query}
spec:
  replicas: 2
  selector: {matchLabels: {app: facedex-query}}
  template:
    metadata:
      labels: {app: facedex-query}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      serviceAccountName: facedex-query
      securityContext: {runAsNonRoot: true}
      containers:
        - name: query
          image: facedex:cpu
          command: [facedex, serve, --host, 0.0.0.0]
          envFrom: [{configMapRef: {name: facedex}}, {secretRef: {name: facedex-keys}}]
          env: [{name: FACEDEX_CACHE, value: /cache}, {name: FACEDEX_SEARCH_MEMORY, value: 8GiB}]
          ports: [{name: http, containerPort: 8000}]
          # It listens only once the index is fetched and the models are warm.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 20, timeoutSeconds: 10}
          resources: {requests: {cpu: "2"}, limits: {memory: 8Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: facedex-query}
spec:
  selector: {app: facedex-query}
  ports: [{port: 80, targetPort: http}]
