# For a Prefect work pool, instead of `facedex deployments`. Its workers need facedex and its environment.
#   FACEDEX_SOURCE=s3://photos FACEDEX_GALLERY=s3://gallery/main prefect deploy --prefect-file deploy/prefect.yaml --all
name: facedex
pull: []

definitions:
  scheduled: &scheduled
    name: facedex
    work_pool: {name: facedex, job_variables: {env: {FACEDEX_WARM_ACTORS: "true"}}}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    parameters: {gallery: "{{ $FACEDEX_GALLERY }}"}
  from_source: &from_source {source: "{{ $FACEDEX_SOURCE }}", gallery: "{{ $FACEDEX_GALLERY }}"}

deployments:
  - <<: *scheduled
    entrypoint: flows.deployments.ingest_events
    parameters: *from_source
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    triggers:
      - expect: [facedex.photos.changed]
        parameters: {photos: "{{ event.payload.photos }}"}
  - <<: *scheduled
    entrypoint: flows.deployments.ingest
    parameters: *from_source
    schedules: [{interval: 3600}]
  - <<: *scheduled
    entrypoint: flows.deployments.reindex
    schedules: [{cron: "0 2 * * *"}]
  - <<: *scheduled
    entrypoint: flows.deployments.cleanup
    schedules: [{cron: "0 3 * * *"}]
