{{- if include "nexus.isControl" . }}
{{- $name := include "nexus.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
data:
  nexus.yaml: | {{- include "nexus.settings" . | nindent 4 }}
  # This file is reloaded when it changes, so the pods' checksum leaves it out.
  placement.yaml: | {{- toYaml (.Values.placement | default dict) | nindent 4 }}
{{- with include "nexus.credentials" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" $ | nindent 4 }}
data: {{- indent 2 . }}
{{- end }}
{{- if not .Values.signingKeys.existingSecret }}
{{- $keys := printf "%s-signing-keys" $name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $keys }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
{{- /* The first pod fills this Secret, so that every rendering is the same. If Helm wrote the key, it would delete one that is left out. */}}
{{- $live := lookup "v1" "Secret" .Release.Namespace $keys }}
{{- if not (dig "metadata" "annotations" "nexus.runs/generated" "" $live) }}
{{- with dig "data" "signing-keys" "" $live }}
data: {signing-keys: {{ quote . }}}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $keys }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
rules: [{apiGroups: [""], resources: [secrets], resourceNames: [{{ $keys }}], verbs: [get, patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $keys }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $keys }}}
subjects:
  {{- range uniq (list (include "nexus.apiAccount" .) (include "nexus.pipelineAccount" .)) }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
{{- end }}
