# Needs the KubeRay operator, a Prefect server, and the secrets that docs/operations.md lists.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [settings.yaml, ray.yaml, drivers.yaml, query.yaml]
# For an index that does not fit in a query pod:
# patches: [{path: query-on-ray.yaml}]
images:
  - {name: facedex, newName: registry.example.com/facedex}
