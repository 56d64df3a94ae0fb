# The token is under `env`, because KubeRay copies that to the workers' init container, and leaves `envFrom` out.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: facedex}
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    env:
      - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: facedex-cluster, key: RAY_AUTH_TOKEN}}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec: # KubeRay makes the head's service account, which may add and remove pods
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray
            image: facedex:cpu
            env:
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: facedex-cluster, key: RAY_AUTH_TOKEN}}}
            resources: {limits: {cpu: "2", memory: 8Gi}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: facedex-writer
          securityContext: {runAsNonRoot: true}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray
              image: facedex:cuda
              envFrom: [{configMapRef: {name: facedex}}]
              env:
                - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: facedex-cluster, key: RAY_AUTH_TOKEN}}}
                - {name: FACEDEX_CACHE, value: /cache}
              resources: {limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}}
              volumeMounts: [{name: cache, mountPath: /cache}]
          volumes: [{name: cache, emptyDir: {}}]
