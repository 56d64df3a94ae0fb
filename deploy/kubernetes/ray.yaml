apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: facedex}
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        serviceAccountName: facedex-writer
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray
            image: facedex:cpu
            envFrom: [{configMapRef: {name: facedex}}, {secretRef: {name: facedex-cluster}}]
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
              envFrom: [{configMapRef: {name: facedex}}, {secretRef: {name: facedex-cluster}}]
              env: [{name: FACEDEX_CACHE, value: /cache}]
              resources: {limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}}
              volumeMounts: [{name: cache, mountPath: /cache}]
          volumes: [{name: cache, emptyDir: {}}]
