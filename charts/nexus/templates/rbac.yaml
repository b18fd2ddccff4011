{{- /* These roles are in the namespaces of the runs. Only `see-nodes` is cluster-wide. */ -}}
{{- $name := include "nexus.name" . }}
{{- $pipeline := include "nexus.pipelineAccount" . }}
{{- $api := include "nexus.isControl" . | empty | ternary $pipeline (include "nexus.apiAccount" .) }}
{{- $holders := dict }}
{{- if include "nexus.isControl" . }}
{{- $_ := set $holders "read-templates" (uniq (list $api $pipeline)) }}
{{- if .Values.sync.enabled }}{{ $_ := set $holders "read-originals" (list $pipeline) }}{{ end }}
{{- if .Values.standalone }}{{ $_ := set $holders "run-jobs" (list $pipeline) }}{{ end }}
{{- else }}
{{- $_ := set $holders "run-jobs" (list $pipeline) }}
{{- if .Values.sync.enabled }}{{ $_ := set $holders "write-copies" (list $pipeline) }}{{ end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}-token
  labels: {{- include "nexus.labels" . | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: {{ $pipeline }}}
{{- end }}
{{- range $account := uniq (list $api $pipeline) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  labels: {{- include "nexus.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.serviceAccountAnnotations }}
{{- end }}
{{- $runsNamespace := include "nexus.runsNamespace" . }}
{{- if and .Values.runsAccount (hasKey $holders "run-jobs") (include "nexus.isOursToInstall" (list . "v1" "ServiceAccount" $runsNamespace "nexus")) }}
---
# This account is for templates that name it, as upstream's do. It has neither a role nor our cloud identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nexus
  namespace: {{ $runsNamespace | quote }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
{{- end }}
{{- $rules := .Files.Get "files/roles.yaml" | fromYaml }}
{{- $byNamespace := dict $runsNamespace $holders }}
{{- if hasKey $holders "run-jobs" }}
{{- $ofQueues := dict "run-jobs" (list $pipeline) }}
{{- if .Values.sync.enabled }}{{ $_ := set $ofQueues "write-queue-copies" (list $pipeline) }}{{ end }}
{{- range without .Values.queueNamespaces $runsNamespace }}{{ $_ := set $byNamespace . $ofQueues }}{{ end }}
{{- end }}
{{- range $namespace, $roles := $byNamespace }}
{{- range $role, $accounts := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "nexus.labels" $ | nindent 4 }}
rules: {{- get $rules $role | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "nexus.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $role }}}
subjects:
  {{- range $accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
{{- end }}
{{- if and .Values.seeNodes (hasKey $holders "run-jobs") }}
{{- $role := printf "%s-%s-see-nodes" .Release.Namespace $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
rules: {{- get $rules "see-nodes" | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  {{- range get $holders "run-jobs" }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
