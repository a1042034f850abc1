apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tercet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  # There is no leader election, so the old operator must be gone before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "tercet.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tercet.labels" . | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090" }}
      annotations: {{- merge (dict) (.Values.podAnnotations | default dict) $scrape | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "tercet.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "tercet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [tercet]
          args: [run, operator]
          env:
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
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          # The port opens once the operator has listed all that it watches.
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
