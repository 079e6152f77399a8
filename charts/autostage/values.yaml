# The operator's image: the Dockerfile's `operator` target.
image:
  repository: autostage-operator
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# The image of jobs whose template names none: the Dockerfile's `runtime` target.
runtimeImage:
  repository: autostage-runtime
  tag: ""

# For the operator's image. A job names its own in spec.template.
imagePullSecrets: []

crds:
  # false leaves the CustomResourceDefinitions to you: kubectl apply -f crds/
  install: true

# One copy acts, and the others take over if it goes.
replicaCount: 1

# The namespaces whose jobs are run: those named, and those that the selector matches. With neither, all.
watchNamespaces: []
namespaceSelector: {}
#  matchLabels: {autostage.dev/enabled: "true"}

# No job runs in kube-*, openshift* or these, which may end in *. Nor in the release's namespace, unless that
# is `default` or in watchNamespaces.
excludeNamespaces: []

# Admission policies confine the operator's account to the objects of jobs.
confineOperator: true

# Who may read the metrics of stage pods, as the `from` of a NetworkPolicy. Empty means the release's namespace
# and those where Prometheus usually runs, such as `monitoring`.
metricsPeers: []

# For every job that does not say otherwise.
jobDefaults:
  # Where a job without spec.output keeps its results: the folder NAMESPACE/NAME of a claim in its namespace.
  # Without a claimName, such a job does not start.
  output:
    claimName: ""
    # With a size, the operator makes the claim in a namespace that lacks it. It never deletes one.
    size: ""
    storageClassName: ""
    accessMode: ReadWriteMany
  # A pod template that each job's own is laid over.
  template: {}
  # ttlSecondsAfterFinished: 604800

operator:
  logLevel: INFO
  # How long a job trains before it may be shrunk, grown or evicted. A queue can set its own.
  minRunSeconds: 300
  # After waiting this long, a job no longer lends the devices that are kept for it to short jobs.
  patienceSeconds: 3600
  # The longest grace period of the stage pods of a job in a queue. Unset, it is 900, or what the job's
  # checkpoint needs if that is more.
  # maxStopSeconds: 900
  # A running job is moved once one of its nodes has not been ready for this long.
  lostNodeSeconds: 60
  # Gives each job a NetworkPolicy that keeps other pods from its ranks.
  networkPolicies: true
  # Auto gives that policy rules for egress where another policy of the namespace cuts the job's pods off.
  # Always is for clusters that deny egress by other means.
  egressRules: Auto
  # A node on which several jobs meet a fault is closed for this long, and twice as long each further time.
  badNodeSeconds: 600
  maxTracesPerNamespace: 32
  # A job fails if its trace pod runs for longer. Allow for downloading the model.
  traceTimeoutSeconds: 3600
  # Planner processes, and the memory of each. One namespace never has all of them, unless there is only one.
  planners: 2
  plannerMemoryMib: 1536
  # A job fails if planning it takes longer. The search stops with its best plan after a quarter of this.
  planningTimeoutSeconds: 120
  # An attempt gives its devices back when a pod is still unschedulable, or cannot pull its image, after this long.
  stuckPodSeconds: 30
  # Likewise when a pod has not started for any other cause. Allow for pulling a large image.
  startTimeoutSeconds: 1800
  # How often everything is listed again, in case a watch missed a change.
  resyncSeconds: 300

# Fast networks, and what pods need to use them. Without one, links between pods are costed as TCP.
# examples/ has InfiniBand, RoCE and EFA, and docs/cluster/networks.md has every field.
# A profile's switchReduction declares switches that add up gradients; see docs/cluster/aggregation.md.
networkProfiles: []

# What lies between the nodes.
fabric:
  # Where no profile applies. The speed is for one direction of one interface.
  tcp:
    gigabitsPerSecond: 10
    interfaces: 1
    latencyMicroseconds: 200
  # Traffic that leaves its rack is this many times slower.
  oversubscription: 2
  # Or what a rack's nodes get to other racks together, in one direction. It replaces oversubscription.
  # uplinkGigabitsPerSecond: 40
  # The most that a node gets to another zone.
  zoneGigabitsPerSecond: 2.5
  zoneLatencyMicroseconds: 1000

# Data sheets that go before the built-in ones. Of the entries whose words are all in a GPU's name,
# the one with the most words wins, and then the first.
gpuCatalogue: []
#  - product: MY GPU
#    memoryGib: 48
#    fp32Teraflops: 90
#    bf16Teraflops: 360
#    memoryGigabytesPerSecond: 960
#    pcieGigabytesPerSecond: 32
#    nvlinkGigabytesPerSecond: 0

# Publishes each node's GPUs and links. It runs the operator's image and takes no GPU.
topologyAgent:
  enabled: true
  # Empty means the nodes that the GPU Operator or Node Feature Discovery marks as having NVIDIA GPUs.
  nodeSelector: {}
  tolerations:
    - operator: Exists
      effect: NoSchedule
  # Often `nvidia`, where NVIDIA's container runtime is not the default one.
  runtimeClassName: ""
  priorityClassName: ""
  resources:
    requests:
      cpu: 5m
      memory: 64Mi
    limits:
      memory: 256Mi

# docs/cluster/monitoring.md has the metrics, the alerts and the dashboards.
metrics:
  # Serves /metrics, /healthz and /readyz.
  port: 8080
  # Puts prometheus.io/scrape and prometheus.io/port on the operator's pod and on stage pods.
  scrapeAnnotations: true
  # For Prometheus Operator: the first finds the operator, and the second the stage pods.
  # `labels` are those that your Prometheus selects monitors by. An empty interval means its own.
  serviceMonitor:
    enabled: false
    interval: ""
    labels: {}
  podMonitor:
    enabled: false
    interval: ""
    labels: {}
    # A stage pod runs a tenant's code. Its scrape fails if it has more samples than this.
    sampleLimit: 1000
  alerts:
    # The rules as a PrometheusRule, for Prometheus Operator.
    prometheusRule: false
    # The rules as a ConfigMap, for another Prometheus to mount.
    configMap: false
    # On either object.
    labels: {}
    # A job has finished no step for this long.
    stalledSeconds: 900
    # A job has waited this long, and its queue is short of its guarantee and its limit.
    starvedSeconds: 3600
    # A job has restarted this often within the window.
    restarts: 3
    restartWindowSeconds: 1800
    # A job that checkpoints periodically has saved nothing for this long.
    checkpointAgeSeconds: 7200
    # The operator has not worked for this long.
    notReconcilingSeconds: 600
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards:
    enabled: false
    # Empty means the release's.
    namespace: ""
    labels:
      grafana_dashboard: "1"
    annotations: {}

resources:
  requests:
    cpu: 100m
    memory: 512Mi
  limits:
    memory: 4Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
