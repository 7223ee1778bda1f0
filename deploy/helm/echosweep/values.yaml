image:
  # No image is published: build one from the Dockerfile, and push it or load it into the nodes.
  repository: echosweep
  tag: ""  # default: the chart's appVersion
  apiTag: ""  # for the API; default: `tag` with the suffix -api
  cudaTag: ""  # for pools with GPUs; default: `tag` with the suffix -cuda
  pullPolicy: IfNotPresent
  pullSecrets: []  # Secret names

auth:
  # Comma-separated tenant:secret pairs. If empty, a key is generated for the tenant `default`.
  apiKeys: ""
  existingSecret: ""  # with the key api-keys

# Settings of the API and both pools, named as their variables, in lowercase and without ECHOSWEEP_:
#   settings: {default_model: mine, deadline_seconds: 30}
settings: {}

listenAddress: 0.0.0.0  # "::" on an IPv6 cluster
drainSeconds: 30  # for requests to finish and jobs to checkpoint when a pod stops

# For the API and both pools: for example a private certificate authority or a model directory.
volumes: []
volumeMounts: []

serviceAccount:
  annotations: {}  # for workload identity

# Applies to every pod. Set the three IDs to null if the platform assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# Under api, each pool, redis and store you can also set nodeSelector, tolerations, affinity,
# topologySpreadConstraints, priorityClassName, runtimeClassName, podAnnotations and podLabels.
# The api and each pool also accept env.
api:
  replicas: 2
  maxUnavailable: 1  # the disruption budget
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 3Gi}

workers:
  segment:
    replicas: 1  # without KEDA
    maxUnavailable: 1
    gpus: 0  # 1 selects the CUDA image, and requests and tolerates a GPU
    gpuResource: nvidia.com/gpu  # or the name of a MIG slice or a shared GPU
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {cpu: 4, memory: 8Gi}  # the CPU limit sets a worker's thread count
    autoscaling:  # with KEDA
      minReplicas: 1
      maxReplicas: 8
      queueLength: 4  # queued or running requests per worker
  reconstruct:
    replicas: 1
    maxUnavailable: 1
    gpus: 0
    gpuResource: nvidia.com/gpu
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {cpu: 4, memory: 16Gi}
    autoscaling:
      minReplicas: 1
      maxReplicas: 4
      queueLength: 1

keda:
  enabled: false
  namespace: keda  # the operator's namespace, which the NetworkPolicy allows to reach Redis
  clusterDomain: cluster.local

redis:
  bundled: true
  password: ""  # generated for the bundled one; required for an external one
  existingSecret: ""  # with the keys redis-url and redis-password
  # Bundled:
  image: redis:7.2-alpine
  maxmemory: 2gb  # above settings.segment_queue_bytes, plus capacity for replies
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 3Gi}
  external:
    host: ""
    port: 6379
    database: 0
    username: ""
    tls: false

store:
  bundled: true
  # Generated for the bundled one. An external one without them uses workload identity.
  accessKeyId: ""
  secretAccessKey: ""
  existingSecret: ""  # with the keys access-key-id and secret-access-key
  # Bundled:
  image: chrislusf/seaweedfs:4.18
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  persistence:
    enabled: true  # without it, jobs and results are lost with the pod
    size: 48Gi  # in Gi or Ti, also for an existingClaim; two thirds of it are usable
    storageClass: ""  # default: the cluster's
    existingClaim: ""
  external:
    location: ""  # s3://BUCKET/PREFIX, or the path of a ReadWriteMany volume in volumeMounts
    endpoint: ""  # default: Amazon's
    region: us-east-1

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}  # override the generated nginx upload annotations

networkPolicy:
  enabled: true
  apiFrom: []  # peers that may call the API; default: all, since it needs a key
  metricsFrom:  # peers that may read port 9090, which needs no key
    - podSelector: {}
  # Additional egress rules for the API and workers, which otherwise reach only DNS and the bundled
  # Redis and store. With an external Redis or store and no rule here, egress is open.
  egress: []
