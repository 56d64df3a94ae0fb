apiVersion: v1
kind: ConfigMap
metadata: {name: facedex}
data:
  FACEDEX_SOURCE: s3://example-photos
  FACEDEX_GALLERY: s3://example-gallery/main
  FACEDEX_SQS_URL: https://sqs.us-east-1.amazonaws.com/111122223333/facedex
  FACEDEX_WARM_ACTORS: "true"
  FACEDEX_ACTORS: "128" # 16 for each worker that ray.yaml allows; a long ingest asks for up to this many
  AWS_DEFAULT_REGION: us-east-1
  PREFECT_API_URL: http://prefect-server:4200/api
---
# Bind these to roles with aws/writer-policy.json and aws/query-policy.json.
apiVersion: v1
kind: ServiceAccount
metadata: {name: facedex-writer}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: facedex-query}
