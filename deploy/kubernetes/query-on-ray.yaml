# For an index that is larger than FACEDEX_SEARCH_MEMORY: the query pods join Ray, whose workers then hold the shards.
apiVersion: apps/v1
kind: Deployment
metadata: {name: facedex-query}
spec:
  template:
    spec:
      containers:
        - name: query
          command: [joined, facedex, serve, --host, 0.0.0.0]
          env:
            - {name: RAY_ADDRESS, value: "facedex-head-svc:6379"}
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: facedex-cluster, key: RAY_AUTH_TOKEN}}}
