# `control` installs Nexus. `shard` installs only the CRDs and a service account, with which a Nexus in
# another cluster runs Jobs in this one.
mode: control

image:
  repository: nexus  # Build the Dockerfile, and push it to where your nodes can pull it.
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Of templates, Jobs and the Secrets that they use, in every cluster. Default: the release's.
# A template can use any Secret or account there, apart from Nexus's own.
runsNamespace: ""
# Where Jobs run, create the account `nexus`, which has no rights. Upstream's manifests name it.
# It is left out by itself if it exists already, unless the chart is rendered without a cluster.
runsAccount: true

# How algorithms reach the API. Default: the Ingress, or else the Service, which other clusters cannot reach.
publicUrl: ""

# Run Jobs in this cluster, as the shard `standalone`.
standalone: true
# A Secret with one key, NAME.kubeconfig, for each other shard. It need not exist yet. Default: RELEASE-shards.
shardsSecret: ""
# Where Jobs run, grant list and watch on nodes and on all pods, so that runs go only where they fit.
seeNodes: true
# Scorers, plugins and autoscaled shards, as in {autoscaled: [standalone], scorers: [{name: MostAllocated}]}.
placement: {}

sync:
  enabled: true  # Copy templates, workgroups and the Secrets and ConfigMaps that they name to the shards.
  alias: ""  # Marks the copies as ours. Default: the installation's id.

auth:
  enabled: true
  oidc:
    issuer: ""
    audience: ""
    nameClaim: sub
    rolesClaim: roles
    roles: {}  # As in {admins: operator, planners: {role: submitter, algorithms: [forecast]}}
    # A role for "*" needs one of these two.
    requiredClaims: {}  # What every token must have, as in {hd: example.com}.
    privateIssuer: false  # Only your own people can get a token from the issuer.

signingKeys:
  # With the key `signing-keys`. Default: generated once, and kept through upgrades and an uninstall.
  # Tools that render the chart without a cluster, such as Argo CD, need one of your own.
  existingSecret: ""

# Without these three, one pod keeps everything on a volume. With all three, the API and the workers scale.
database:
  url: ""  # postgresql://USER:PASSWORD@HOST/NAME
  existingSecret: ""  # In place of that, a Secret that has it under `key`.
  key: url
redis:
  url: ""  # redis://:PASSWORD@HOST:6379/0
  existingSecret: ""
  key: url
objectStore:
  url: ""  # s3://BUCKET/PREFIX
  endpoint: ""  # For another server than Amazon's.
  region: ""
  accessKeyId: ""  # Leave both out to use the service accounts' cloud identity.
  secretAccessKey: ""
  existingSecret: ""  # In place of those, a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.

# The single pod's volume. It is kept through an uninstall.
persistence:
  size: 10Gi
  storageClass: ""  # Default: the cluster's. It must be a block device: SQLite is not safe on NFS.
  existingClaim: ""

api:
  replicas: 2  # Only when scaled.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1536Mi}  # Leaves room for max-bytes-in-flight.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 6
    targetCpuPercent: 200  # Of the request. A process can use one core.
worker:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

# For pinned and Mid runs in a cluster without Koordinator, in either mode. It runs as root, and reads the
# kubelet's folder: see docs/tiers.md.
agent:
  enabled: false
  limitMidPods: false  # Set the cgroup limits of Nexus's own Mid pods, which otherwise have none.
  mid: {}  # As in {midUnallocatedPercent: 50, midCPUThresholdPercent: 40}.
  # Each is left out by itself where it exists already, unless the chart is rendered without a cluster.
  crd: true
  priorityClasses: true
  # The agent's own, so that it is evicted after the pods that it limits. If it does not exist, no agent starts.
  priorityClassName: koord-prod
  kubelet:
    root: /var/lib/kubelet
    port: 10250
    verify: true  # Turn it off if kubelets sign their own certificates, as they do under kubeadm.
    right: nodes/configz  # Before Kubernetes 1.33: nodes/proxy, which also opens every container.
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 192Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]

# The limits, periods and log settings of `nexus serve` and `nexus worker`, as in {max-pending: 200, rate-limit: 50}.
settings: {}

service:
  type: ClusterIP
  port: 8080
  annotations: {}
ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  # Algorithms use it too, so it must pass large bodies and long waits, and log no address. For ingress-nginx:
  #   nginx.ingress.kubernetes.io/proxy-body-size: 500m
  #   nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  #   nginx.ingress.kubernetes.io/enable-access-log: "false"
  annotations: {}

monitoring:
  serviceMonitor: false  # These two need the Prometheus operator.
  alerts: false
  dashboard: false  # A ConfigMap with the label that Grafana's sidecar looks for.
  labels: {}  # By which your Prometheus selects the first two.

serviceAccountAnnotations: {}  # For RELEASE-server and RELEASE-worker, as for a cloud identity.
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
nodeSelector: {}
tolerations: []
affinity: {}
