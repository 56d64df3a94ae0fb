# Needs the KubeRay operator, a Prefect server, and the secrets that docs/operations.md lists.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [settings.yaml, ray.yaml, drivers.yaml, query.yaml]
images:
  - {name: facedex, newName: registry.example.com/facedex}
