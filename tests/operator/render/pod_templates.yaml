plain-2-decode:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: decode, app.kubernetes.io/instance: plain-2, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: plain-2, tercet.dev/role: decode}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, decode]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"plain-2","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc"}],"trust":{"secrets_dir":"/etc/tercet/members","tls_dir":"/etc/tercet/members-tls","tls_name":"plain-2.default.svc"},"host":"0.0.0.0","drain_seconds":120.0,"role":"decode"}'}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 2}
      livenessProbe:
        failureThreshold: 3
        grpc: &id001 {port: 9002, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: decode
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9002}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 768Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id001
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/members-tls, name: members-tls, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    terminationGracePeriodSeconds: 137
    volumes:
    - emptyDir: {}
      name: models
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: plain-2-members}
    - name: members-tls
      secret:
        items:
        - {key: ca.crt, path: ca.crt}
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: plain-2-members-tls
    - emptyDir: {medium: Memory, sizeLimit: 128Mi}
      name: shm
plain-2-gateway:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: gateway, app.kubernetes.io/instance: plain-2, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: plain-2, tercet.dev/role: gateway}
  spec:
    containers:
    - args: [run, gateway, --settings, /etc/tercet/settings/settings.json]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 5}
      livenessProbe:
        failureThreshold: 3
        httpGet: &id002 {path: /healthz, port: http}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: gateway
      ports:
      - {containerPort: 8000, name: http}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        httpGet: {path: /readyz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        httpGet: *id002
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/settings, name: settings, readOnly: true}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/members-tls, name: members-tls, readOnly: true}
      - {mountPath: /etc/tercet/keys, name: keys, readOnly: true}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    serviceAccountName: plain-2-gateway
    terminationGracePeriodSeconds: 252
    volumes:
    - emptyDir: {}
      name: models
    - emptyDir: {}
      name: tmp
    - configMap: {name: plain-2-gateway}
      name: settings
    - name: members
      secret: {secretName: plain-2-members}
    - name: members-tls
      secret:
        items:
        - {key: ca.crt, path: ca.crt}
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: plain-2-members-tls
    - name: keys
      secret: {optional: true, secretName: plain-2-api-keys}
plain-2-prefill:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: prefill, app.kubernetes.io/instance: plain-2, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: plain-2, tercet.dev/role: prefill}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, prefill]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"plain-2","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc"}],"trust":{"secrets_dir":"/etc/tercet/members","tls_dir":"/etc/tercet/members-tls","tls_name":"plain-2.default.svc"},"host":"0.0.0.0","drain_seconds":120.0,"role":"prefill"}'}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 2}
      livenessProbe:
        failureThreshold: 3
        grpc: &id003 {port: 9002, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: prefill
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9002}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 768Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id003
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/members-tls, name: members-tls, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    terminationGracePeriodSeconds: 127
    volumes:
    - emptyDir: {}
      name: models
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: plain-2-members}
    - name: members-tls
      secret:
        items:
        - {key: ca.crt, path: ca.crt}
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: plain-2-members-tls
    - emptyDir: {medium: Memory, sizeLimit: 128Mi}
      name: shm
plain-decode:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: decode, app.kubernetes.io/instance: plain, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: plain, tercet.dev/role: decode}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, decode]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"plain","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc"}],"trust":{"secrets_dir":"/etc/tercet/members"},"host":"0.0.0.0","drain_seconds":120.0,"role":"decode"}'}
      image: tercet:recorded
      livenessProbe:
        failureThreshold: 3
        grpc: &id004 {port: 9000, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: decode
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9000}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 768Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id004
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 135
    volumes:
    - emptyDir: {}
      name: models
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: plain-members}
    - emptyDir: {medium: Memory, sizeLimit: 128Mi}
      name: shm
plain-gateway:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: gateway, app.kubernetes.io/instance: plain, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: plain, tercet.dev/role: gateway}
  spec:
    containers:
    - args: [run, gateway, --settings, /etc/tercet/settings/settings.json]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 5}
      livenessProbe:
        failureThreshold: 3
        httpGet: &id005 {path: /healthz, port: http}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: gateway
      ports:
      - {containerPort: 8000, name: http}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        httpGet: {path: /readyz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        httpGet: *id005
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/settings, name: settings, readOnly: true}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/keys, name: keys, readOnly: true}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    serviceAccountName: plain-gateway
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 252
    volumes:
    - emptyDir: {}
      name: models
    - emptyDir: {}
      name: tmp
    - configMap: {name: plain-gateway}
      name: settings
    - name: members
      secret: {secretName: plain-members}
    - name: keys
      secret: {secretName: plain-api-keys}
plain-prefill:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: prefill, app.kubernetes.io/instance: plain, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: plain, tercet.dev/role: prefill}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, prefill]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"plain","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc"}],"trust":{"secrets_dir":"/etc/tercet/members"},"host":"0.0.0.0","drain_seconds":120.0,"role":"prefill"}'}
      image: tercet:recorded
      livenessProbe:
        failureThreshold: 3
        grpc: &id006 {port: 9000, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: prefill
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9000}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 768Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id006
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 125
    volumes:
    - emptyDir: {}
      name: models
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: plain-members}
    - emptyDir: {medium: Memory, sizeLimit: 128Mi}
      name: shm
tuned-2-decode:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: decode, app.kubernetes.io/instance: tuned-2, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: tuned-2, tercet.dev/role: decode}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, decode]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"tuned-2","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc","weights":"bf16","max_context":2048}],"trust":{"secrets_dir":"/etc/tercet/members","tls_dir":"/etc/tercet/members-tls","tls_name":"tuned-2.default.svc"},"host":"0.0.0.0","drain_seconds":45.0,"role":"decode","threads":2,"hot_bytes":1073741824}'}
      - {name: HF_HUB_OFFLINE, value: '1'}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 2}
      livenessProbe:
        failureThreshold: 3
        grpc: &id007 {port: 9002, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: decode
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9002}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 1472Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id007
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models, readOnly: true}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/members-tls, name: members-tls, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    terminationGracePeriodSeconds: 62
    volumes:
    - name: models
      persistentVolumeClaim: {claimName: models, readOnly: true}
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: tuned-2-members}
    - name: members-tls
      secret:
        items:
        - {key: ca.crt, path: ca.crt}
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: tuned-2-members-tls
    - emptyDir: {medium: Memory, sizeLimit: 128Mi}
      name: shm
tuned-2-gateway:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: gateway, app.kubernetes.io/instance: tuned-2, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, team: search, tercet.dev/pool: tuned-2, tercet.dev/role: gateway}
  spec:
    containers:
    - args: [run, gateway, --settings, /etc/tercet/settings/settings.json]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: HF_HUB_OFFLINE, value: '1'}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 5}
      livenessProbe:
        failureThreshold: 3
        httpGet: &id008 {path: /healthz, port: http}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: gateway
      ports:
      - {containerPort: 8000, name: http}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        httpGet: {path: /readyz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        httpGet: *id008
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models, readOnly: true}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/settings, name: settings, readOnly: true}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/members-tls, name: members-tls, readOnly: true}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    serviceAccountName: tuned-2-gateway
    terminationGracePeriodSeconds: 102
    volumes:
    - name: models
      persistentVolumeClaim: {claimName: models, readOnly: true}
    - emptyDir: {}
      name: tmp
    - configMap: {name: tuned-2-gateway}
      name: settings
    - name: members
      secret: {secretName: tuned-2-members}
    - name: members-tls
      secret:
        items:
        - {key: ca.crt, path: ca.crt}
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: tuned-2-members-tls
tuned-2-prefill:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: prefill, app.kubernetes.io/instance: tuned-2, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: tuned-2, tercet.dev/role: prefill}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, prefill]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"tuned-2","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc","weights":"bf16","max_context":2048}],"trust":{"secrets_dir":"/etc/tercet/members","tls_dir":"/etc/tercet/members-tls","tls_name":"tuned-2.default.svc"},"host":"0.0.0.0","drain_seconds":45.0,"role":"prefill"}'}
      - {name: HF_HUB_OFFLINE, value: '1'}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 2}
      livenessProbe:
        failureThreshold: 3
        grpc: &id009 {port: 9002, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: prefill
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9002}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        limits: {cpu: '0.2', memory: 2Gi, nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id009
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models, readOnly: true}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /etc/tercet/members-tls, name: members-tls, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    nodeSelector: {chip: h100}
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    terminationGracePeriodSeconds: 52
    tolerations:
    - {key: gpu}
    volumes:
    - name: models
      persistentVolumeClaim: {claimName: models, readOnly: true}
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: tuned-2-members}
    - name: members-tls
      secret:
        items:
        - {key: ca.crt, path: ca.crt}
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: tuned-2-members-tls
    - emptyDir: {medium: Memory, sizeLimit: 512Mi}
      name: shm
tuned-decode:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: decode, app.kubernetes.io/instance: tuned, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: tuned, tercet.dev/role: decode}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, decode]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"tuned","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc","weights":"bf16","max_context":2048}],"trust":{"secrets_dir":"/etc/tercet/members"},"host":"0.0.0.0","drain_seconds":45.0,"role":"decode","threads":2,"hot_bytes":1073741824}'}
      - {name: HF_HUB_OFFLINE, value: '1'}
      image: tercet:recorded
      livenessProbe:
        failureThreshold: 3
        grpc: &id010 {port: 9000, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: decode
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9000}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 1472Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id010
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 60
    volumes:
    - name: models
      persistentVolumeClaim: {claimName: models}
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: tuned-members}
    - emptyDir: {medium: Memory, sizeLimit: 128Mi}
      name: shm
tuned-gateway:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: gateway, app.kubernetes.io/instance: tuned, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, team: search, tercet.dev/pool: tuned, tercet.dev/role: gateway}
  spec:
    containers:
    - args: [run, gateway, --settings, /etc/tercet/settings/settings.json]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: HF_HUB_OFFLINE, value: '1'}
      image: tercet:recorded
      lifecycle:
        preStop:
          sleep: {seconds: 5}
      livenessProbe:
        failureThreshold: 3
        httpGet: &id011 {path: /healthz, port: http}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: gateway
      ports:
      - {containerPort: 8000, name: http}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        httpGet: {path: /readyz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        httpGet: *id011
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/settings, name: settings, readOnly: true}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
    enableServiceLinks: false
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    serviceAccountName: tuned-gateway
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 102
    volumes:
    - name: models
      persistentVolumeClaim: {claimName: models}
    - emptyDir: {}
      name: tmp
    - configMap: {name: tuned-gateway}
      name: settings
    - name: members
      secret: {secretName: tuned-members}
tuned-prefill:
  metadata:
    annotations: {prometheus.io/path: /metrics, prometheus.io/port: '9090', prometheus.io/scrape: 'true'}
    labels: {app.kubernetes.io/component: prefill, app.kubernetes.io/instance: tuned, app.kubernetes.io/managed-by: tercet-operator,
      app.kubernetes.io/name: tercet, tercet.dev/pool: tuned, tercet.dev/role: prefill}
  spec:
    automountServiceAccountToken: false
    containers:
    - args: [run, prefill]
      command: [tercet]
      env:
      - {name: HF_HOME, value: /var/cache/tercet/models}
      - {name: TERCET_SETTINGS, value: '{"pool":"tuned","models":[{"name":"m","source":"owner/model","revision":"cccccccccccccccccccccccccccccccccccccccc","weights":"bf16","max_context":2048}],"trust":{"secrets_dir":"/etc/tercet/members"},"host":"0.0.0.0","drain_seconds":45.0,"role":"prefill"}'}
      - {name: HF_HUB_OFFLINE, value: '1'}
      image: tercet:recorded
      livenessProbe:
        failureThreshold: 3
        grpc: &id012 {port: 9000, service: tercet.v1.Liveness}
        periodSeconds: 10
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      name: prefill
      ports:
      - {containerPort: 9000, name: grpc}
      - {containerPort: 9090, name: metrics}
      readinessProbe:
        failureThreshold: 3
        grpc: {port: 9000}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        limits: {cpu: '0.2', memory: 2Gi, nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      startupProbe:
        failureThreshold: 1800
        grpc: *id012
        periodSeconds: 2
        terminationGracePeriodSeconds: 5
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /var/cache/tercet/models, name: models}
      - {mountPath: /tmp, name: tmp}
      - {mountPath: /etc/tercet/members, name: members, readOnly: true}
      - {mountPath: /dev/shm, name: shm}
    enableServiceLinks: false
    nodeSelector: {chip: h100}
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile: {type: RuntimeDefault}
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 50
    tolerations:
    - {key: gpu}
    volumes:
    - name: models
      persistentVolumeClaim: {claimName: models}
    - emptyDir: {}
      name: tmp
    - name: members
      secret: {secretName: tuned-members}
    - emptyDir: {medium: Memory, sizeLimit: 512Mi}
      name: shm
