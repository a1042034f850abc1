{{- $labels := include "tercet.labels" . | fromYaml }}
{{- range $name, $_ := .Values.podLabels }}
{{- if hasKey $labels $name }}{{ fail (printf "podLabels: the chart sets %s itself" $name) }}{{ end }}
{{- end }}
{{- range .Values.env }}
{{- if contains (printf "- name: %s\n" .name) (include "tercet.env" $) }}
{{- fail (printf "env: the chart sets %s itself, from its other values" .name) }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tercet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas | default 1 }}
  # Release 0.1.0 takes no Lease, so in an upgrade or a rollback the old pods must be gone before new ones start.
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "tercet.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict) $labels (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090" }}
      annotations: {{- merge (dict) (.Values.podAnnotations | default dict) $scrape | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "tercet.name" . }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- $apart := include "tercet.antiAffinity" . | fromYaml }}
      affinity: {{- merge (.Values.affinity | default dict | deepCopy) $apart | toYaml | nindent 8 }}
      containers:
        - name: operator
          image: {{ include "tercet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [tercet]
          args: [run, operator]
          env:
            {{- include "tercet.env" . | nindent 12 }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          # It passes once the operator stands by, or leads and has listed all that it watches.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
          # A user's certificate is checked from files.
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tercet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tercet.selector" . | nindent 6 }}
{{- end }}

{{- define "tercet.env" -}}
- name: TERCET_IMAGE
  value: {{ include "tercet.image" . | quote }}
- name: TERCET_IMAGE_PULL_POLICY
  value: {{ .Values.image.pullPolicy }}
- name: TERCET_IMAGE_PULL_SECRETS
  value: "{{ range .Values.imagePullSecrets }}{{ .name }},{{ end }}"
- name: TERCET_NAMESPACES
  value: {{ join "," .Values.watchNamespaces | quote }}
- name: TERCET_LOG_LEVEL
  value: {{ .Values.logLevel }}
- name: TERCET_LEASE
  value: {{ .Release.Namespace }}/{{ include "tercet.name" . }}
- name: TERCET_POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
{{- end }}

{{/* Not spread constraints: with one for zones, the scheduler would ignore both on nodes that have no zone. */}}
{{- define "tercet.antiAffinity" -}}
podAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    {{- range $key, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
    - weight: {{ $weight }}
      podAffinityTerm:
        topologyKey: {{ $key }}
        labelSelector:
          matchLabels: {{- include "tercet.selector" $ | nindent 12 }}
    {{- end }}
{{- end }}
