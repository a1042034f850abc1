{{- define "tercet.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* Roles outside the release's namespace carry its name, so that two releases cannot share one. */}}
{{- define "tercet.roleName" -}}
{{ include "tercet.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* A values file gives an unquoted tag of digits as a float, which would be printed with an exponent. */}}
{{- define "tercet.image" -}}
{{- $image := .Values.image -}}
{{- if regexMatch "@.*:" $image.repository -}}
{{- fail (printf "image.repository: %s has a digest; give the part after the @ as image.digest" $image.repository) -}}
{{- else if contains ":" (base $image.repository) -}}
{{- fail (printf "image.repository: %s has a tag; give the part after the last colon as image.tag" $image.repository) -}}
{{- end -}}
{{- $image.repository -}}
{{- with $image.tag | default (ternary .Chart.AppVersion "" (empty $image.digest)) -}}
:{{ kindIs "float64" . | ternary (int64 .) . }}
{{- end -}}
{{- with $image.digest }}@{{ . }}{{ end -}}
{{- end }}

{{- define "tercet.selector" -}}
app.kubernetes.io/name: tercet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "tercet.labels" -}}
{{ include "tercet.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the operator may do wherever it serves pools. */}}
{{- define "tercet.poolRules" -}}
- apiGroups: [tercet.dev]
  resources: [inferencepools]
  verbs: [get, list, watch]
- apiGroups: [tercet.dev]
  resources: [inferencepools/status]
  verbs: [patch]
# Some clusters ask this of whoever sets blockOwnerDeletion on a child.
- apiGroups: [tercet.dev]
  resources: [inferencepools/finalizers]
  verbs: [update]
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [deployments/scale]
  verbs: [patch]
- apiGroups: [""]
  resources: [services, configmaps, serviceaccounts]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
# It says when a pool names a claim that does not exist.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get, list, watch, create, patch, delete]
# It makes a pool's first key and its certificate, and renews the certificate. It can delete no Secret.
# RBAC cannot say which Secrets it may patch, so an admission policy does.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, patch]
# It annotates pods, so that their nodes pass on new settings, keys and certificates at once.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
# It grants these to gateways, and may grant only what it has.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [get, list, watch]
# Only an Event says why a Job's pod is refused.
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
{{- end }}

{{/* Takes a list of the chart's context and the kind of role. */}}
{{- define "tercet.binding" -}}
{{- $chart := index . 0 -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ include "tercet.roleName" $chart }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tercet.name" $chart }}
    namespace: {{ $chart.Release.Namespace | quote }}
{{- end }}
