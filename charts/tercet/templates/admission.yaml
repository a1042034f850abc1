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
{{- end }}
