{{- if .Values.admissionPolicy.enabled }}
# The operator would otherwise lend its right to publish a Service to anyone who may write a pool.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "tercet.roleName" . }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [tercet.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [inferencepools]
  variables:
    - name: service
      expression: object.?spec.?gateway.?service.orValue({})
    - name: plain
      expression: >-
        variables.service.?type.orValue('ClusterIP') == 'ClusterIP'
        && size(variables.service.?annotations.orValue({})) == 0
        && size(variables.service.?labels.orValue({})) == 0
    - name: unchanged
      expression: oldObject != null && oldObject.?spec.?gateway.?service.orValue({}) == variables.service
  validations:
    - expression: >-
        variables.plain || variables.unchanged
        || authorizer.group('').resource('services').namespace(request.namespace).check('create').allowed()
      message: "spec.gateway.service: only those who may create Services in this namespace can set it"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "tercet.roleName" . }}
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  policyName: {{ include "tercet.roleName" . }}
  validationActions: [Deny]
---
# Of all Secrets, the operator may change only the certificates that it issued, and the owners of a pool's keys.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "tercet.roleName" . }}.secrets
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [secrets]
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "tercet.name" . }}'
  variables:
    - name: secret
      expression: "oldObject == null ? object : oldObject"
    - name: pool
      expression: variables.secret.metadata.?labels[?'tercet.dev/pool'].orValue('')
    - name: certificate
      expression: >-
        variables.secret.type == 'tercet.dev/certificate' && object.metadata.name == variables.pool + '-members-tls'
    - name: keys
      expression: variables.secret.type == 'Opaque' && object.metadata.name == variables.pool + '-api-keys'
    - name: members
      expression: variables.secret.type == 'Opaque' && object.metadata.name == variables.pool + '-members'
  validations:
    - expression: oldObject != null || variables.certificate || variables.keys || variables.members
      message: Tercet's operator may create only a pool's own Secrets
      reason: Forbidden
    - expression: >-
        oldObject == null || variables.certificate
        || (variables.keys && object.?data.orValue({}) == oldObject.?data.orValue({})
        && object.?immutable.orValue(false) == oldObject.?immutable.orValue(false)
        && object.metadata.?ownerReferences.orValue([]).all(it, it in oldObject.metadata.?ownerReferences.orValue([])))
      message: Tercet's operator may change only the certificates that it issued
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "tercet.roleName" . }}.secrets
  labels: {{- include "tercet.labels" . | nindent 4 }}
spec:
  policyName: {{ include "tercet.roleName" . }}.secrets
  validationActions: [Deny]
{{- end }}
