apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tercet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
# The pods ask for the token themselves. An upgrade that raises `replicas` briefly scales up the old pods, and
# those of release 0.1.0, which take no Lease, then start without a token.
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "tercet.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
rules:
  # It creates the Lease by server-side apply, which lets RBAC limit even that to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "tercet.name" . }}]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "tercet.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "tercet.name" . }}-lease
subjects:
  - kind: ServiceAccount
    name: {{ include "tercet.name" . }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "tercet.roleName" . }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
rules:
  - apiGroups: [tercet.dev]
    resources: [acceleratorclasses]
    verbs: [list, watch]
  {{- if not .Values.watchNamespaces }}
  {{- include "tercet.poolRules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "tercet.roleName" . }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
{{ include "tercet.binding" (list . "ClusterRole") }}
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "tercet.roleName" $ }}
  namespace: {{ quote . }}
  labels: {{- include "tercet.labels" $ | nindent 4 }}
rules: {{- include "tercet.poolRules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "tercet.roleName" $ }}
  namespace: {{ quote . }}
  labels: {{- include "tercet.labels" $ | nindent 4 }}
{{ include "tercet.binding" (list $ "Role") }}
{{- end }}
