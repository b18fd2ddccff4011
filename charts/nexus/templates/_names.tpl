{{- define "nexus.name" -}}
{{- ternary .Release.Name (printf "%s-nexus" .Release.Name) (contains "nexus" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{- define "nexus.runsNamespace" -}}
{{- .Values.runsNamespace | default .Release.Namespace -}}
{{- end -}}

{{/* None of our accounts is called `nexus`, which is the one that upstream's manifests give their pods. */}}
{{- define "nexus.apiAccount" -}}
{{ include "nexus.name" . }}-server
{{- end -}}

{{- define "nexus.pipelineAccount" -}}
{{- if not (include "nexus.isControl" .) -}}
{{ include "nexus.name" . }}-shard
{{- else if include "nexus.isScaled" . -}}
{{ include "nexus.name" . }}-worker
{{- else -}}
{{ include "nexus.apiAccount" . }}
{{- end -}}
{{- end -}}

{{- define "nexus.shardsSecret" -}}
{{- .Values.shardsSecret | default (printf "%s-shards" (include "nexus.name" .)) -}}
{{- end -}}

{{- define "nexus.serviceUrl" -}}
http://{{ include "nexus.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end -}}

{{- define "nexus.publicUrl" -}}
{{- if .Values.publicUrl -}}
{{ .Values.publicUrl }}
{{- else if .Values.ingress.enabled -}}
{{ .Values.ingress.tlsSecret | empty | ternary "http" "https" }}://{{ .Values.ingress.host }}
{{- else -}}
{{ include "nexus.serviceUrl" . }}
{{- end -}}
{{- end -}}

{{- define "nexus.selector" -}}
app.kubernetes.io/name: nexus
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "nexus.labels" -}}
{{ include "nexus.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Each of these is "true" or empty. */}}
{{- define "nexus.isControl" -}}
{{- if eq .Values.mode "control" }}true{{ end -}}
{{- end -}}

{{- define "nexus.hasDatabase" -}}
{{- if or .Values.database.url .Values.database.existingSecret }}true{{ end -}}
{{- end -}}

{{- define "nexus.isScaled" -}}
{{- if and (include "nexus.isControl" .) (or .Values.redis.url .Values.redis.existingSecret) }}true{{ end -}}
{{- end -}}

{{/* Takes the root, and an object's API version, kind, namespace and name. */}}
{{- define "nexus.isOursToInstall" -}}
{{- $root := index . 0 }}{{ $live := lookup (index . 1) (index . 2) (index . 3) (index . 4) }}
{{- $owner := dig "metadata" "annotations" dict $live }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") $root.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $root.Release.Namespace) }}
{{- if or (not $live) $isOurs }}true{{ end -}}
{{- end -}}

{{- define "nexus.needsVolume" -}}
{{- if not (and (include "nexus.hasDatabase" .) .Values.objectStore.url) }}true{{ end -}}
{{- end -}}
