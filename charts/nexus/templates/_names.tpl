{{- define "nexus.name" -}}
{{- ternary .Release.Name (printf "%s-nexus" .Release.Name) (contains "nexus" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{- define "nexus.runsNamespace" -}}
{{- .Values.runsNamespace | default .Release.Namespace -}}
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

{{- define "nexus.needsVolume" -}}
{{- if not (and (include "nexus.hasDatabase" .) .Values.objectStore.url) }}true{{ end -}}
{{- end -}}
