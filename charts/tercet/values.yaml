# The image of the operator, and of each pool's pods unless the pool or its AcceleratorClass names another.
image:
  repository: tercet
  # Empty: the chart's appVersion, or none if there is a digest.
  tag: ""
  # Such as sha256:0123...: it decides which image is run, whatever the tag.
  digest: ""
  # For pools' pods too.
  pullPolicy: IfNotPresent

# Such as [{name: registry}]. Pools' pods get the same names, so put these Secrets in their namespaces too.
imagePullSecrets: []

# The namespaces whose pools are served. They must exist, and the operator gets rights in no other.
# Empty: all namespaces.
watchNamespaces: []

# Lets only those who may create Services set a pool's `gateway.service`, and lets the operator change
# no Secret but a pool's certificate.
admissionPolicy:
  enabled: true

# Adds pools to the built-in roles: `view` may read them, and `edit` and `admin` may write them.
userRoles:
  aggregate: true

# debug, info, warning or error.
logLevel: info

# Nothing is detected: each object is made only if it is switched on here.
monitoring:
  # These two need the Prometheus Operator's CRDs. Give them the labels that your Prometheus selects by,
  # such as {release: kube-prometheus-stack}.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboards:
    enabled: false
    # Empty: the release's.
    namespace: ""
    labels:
      grafana_dashboard: "1"
    annotations: {}

# The rest is for the operator's own pods.

# One leads, and the others stand by. With 2, pools still follow edits and scale when a node is lost.
replicas: 1
# Such as [{name: TERCET_LOG_FORMAT, value: text}], or with valueFrom. Pools have their own `env`.
env: []
priorityClassName: ""
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
# Unless this has preferred pod anti-affinity of its own, replicas prefer different nodes and zones.
affinity: {}
