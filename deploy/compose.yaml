# A folder of photos, kept searchable in a gallery on SeaweedFS. docs/operations.md says how to start it.
name: facedex

x-environment: &environment
  FACEDEX_GALLERY: s3://gallery/main
  AWS_ENDPOINT_URL: http://storage:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_ACCESS_KEY_ID: facedex
  AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:?}

x-driver-environment: &driver-environment
  <<: *environment
  FACEDEX_MODEL: ${FACEDEX_MODEL:-}
  FACEDEX_LABELS: ${FACEDEX_LABELS:-}
  RAY_ADDRESS: ray:6379
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: facedex:${PREFECT_PASSWORD:?}

x-facedex: &facedex
  image: facedex:cpu
  pull_policy: never # `bucket` builds it; services that build one tag at the same time collide
  init: true
  restart: unless-stopped
  shm_size: 1gb
  volumes: ["${PHOTOS:?}:/photos:ro"]

services:
  storage:
    image: chrislusf/seaweedfs:4.18
    command: server -s3 -dir=/data -master.telemetry=false -s3.port.iceberg=0 -master.volumeSizeLimitMB=1024 -volume.max=0
    environment:
      AWS_ACCESS_KEY_ID: facedex
      AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:?}
    restart: unless-stopped
    volumes: ["storage:/data"]

  bucket:
    <<: *facedex
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    pull_policy: build
    command:
      - python
      - -c
      - import boto3; s3 = boto3.client('s3'); s3.list_buckets()['Buckets'] or s3.create_bucket(Bucket='gallery')
    environment: *environment
    restart: on-failure
    depends_on: [storage]

  prefect:
    <<: *facedex
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_API_AUTH_STRING: facedex:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
    volumes: []
    ports: ["127.0.0.1:4200:4200"]

  ray:
    <<: *facedex
    command: ray start --head --port=6379 --include-dashboard=false --object-store-memory=268435456 --block
    environment:
      <<: *environment
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}

  intake:
    <<: *facedex
    command: joined facedex intake /photos
    environment: *driver-environment
    depends_on: [bucket, prefect, ray]

  deployments:
    <<: *facedex
    command: joined facedex deployments /photos
    environment: *driver-environment
    depends_on: [intake]

  query:
    <<: *facedex
    command: facedex serve --host 0.0.0.0
    environment:
      <<: *environment
      FACEDEX_SEARCH_KEYS: ${FACEDEX_SEARCH_KEYS:?}
      FACEDEX_ADMIN_KEYS: ${FACEDEX_ADMIN_KEYS:?}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck: {test: "wget -q -O- http://127.0.0.1:8000/readyz", interval: 10s}
    depends_on: [intake]

volumes:
  storage:
