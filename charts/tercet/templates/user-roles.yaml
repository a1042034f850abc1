{{- $aggregate := dig "userRoles" "aggregate" true .Values.AsMap -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-pool-viewer
  labels: {{- include "tercet.labels" . | nindent 4 }}
    {{- if $aggregate }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [tercet.dev]
    resources: [inferencepools, inferencepools/status]
    verbs: [get, list, watch]
---
# A pool's pods can use any Secret and ServiceAccount in its namespace, as a Deployment's can, so this belongs in
# `edit`. It leaves out the status, which decides the pool's image and its models' commits.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-pool-editor
  labels: {{- include "tercet.labels" . | nindent 4 }}
    {{- if $aggregate }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - apiGroups: [tercet.dev]
    resources: [inferencepools]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
# Classes are cluster-wide, so only a ClusterRoleBinding gives this any effect. No role writes them, because a
# class chooses the image that pools run in every namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-class-viewer
  labels: {{- include "tercet.labels" . | nindent 4 }}
    {{- if $aggregate }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [tercet.dev]
    resources: [acceleratorclasses]
    verbs: [get, list, watch]
