apiVersion: apps/v1
kind: Deployment
metadata: {name: facedex-intake}
spec:
  replicas: 1
  selector: {matchLabels: {app: facedex-intake}}
  template:
    metadata: {labels: {app: facedex-intake}}
    spec:
      serviceAccountName: facedex-writer
      securityContext: {runAsNonRoot: true}
      containers:
        - name: intake
          image: facedex:cpu
          command: [joined, facedex, intake, $(FACEDEX_SOURCE)]
          envFrom: [{configMapRef: {name: facedex}}, {secretRef: {name: facedex-cluster}}]
          env:
            - {name: RAY_ADDRESS, value: "facedex-head-svc:6379"}
            - {name: FACEDEX_DEVICE, value: cuda} # of the actors; it then waits for a GPU node
          resources: {requests: {cpu: "1", memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: facedex-deployments}
spec:
  replicas: 1
  selector: {matchLabels: {app: facedex-deployments}}
  template:
    metadata: {labels: {app: facedex-deployments}}
    spec:
      serviceAccountName: facedex-writer
      securityContext: {runAsNonRoot: true}
      containers:
        - name: deployments
          image: facedex:cpu
          command: [joined, facedex, deployments, $(FACEDEX_SOURCE)]
          envFrom: [{configMapRef: {name: facedex}}, {secretRef: {name: facedex-cluster}}]
          env:
            - {name: RAY_ADDRESS, value: "facedex-head-svc:6379"}
            - {name: FACEDEX_DEVICE, value: cuda} # of the actors; it then waits for a GPU node
          resources: {requests: {cpu: "1", memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
