{{- /* Lists this release's own objects. Nexus refuses a run that names one, and copies none to a shard. */ -}}
{{- $name := include "nexus.name" . }}
{{- $accounts := list (include "nexus.pipelineAccount" .) }}
{{- $secrets := list }}
{{- $claims := list }}
{{- $configMaps := list (printf "%s-reserved" $name) }}
{{- if .Values.agent.enabled }}{{ $accounts = append $accounts (printf "%s-agent" $name) }}{{ end }}
{{- range .Values.imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end }}
{{- if include "nexus.isControl" . }}
{{- $accounts = append $accounts (include "nexus.apiAccount" .) }}
{{- if include "nexus.isScaled" . }}{{ $accounts = append $accounts (printf "%s-migrate" $name) }}{{ end }}
{{- $configMaps = append $configMaps $name }}
{{- /* The generated keys and the claim are kept after the release has stopped using them. */}}
{{- $claims = list $name .Values.persistence.existingClaim }}
{{- $secrets = concat $secrets (list
  (printf "%s-signing-keys" $name) (printf "%s-migrate" $name) (include "nexus.shardsSecret" .)
  .Values.signingKeys.existingSecret .Values.database.existingSecret .Values.redis.existingSecret
  .Values.objectStore.existingSecret .Values.ingress.tlsSecret .Values.auth.oidc.clientSecretName) }}
{{- if include "nexus.credentials" . }}{{ $secrets = append $secrets $name }}{{ end }}
{{- range .Values.extraEnv }}
{{- $secrets = append $secrets (dig "valueFrom" "secretKeyRef" "name" "" .) }}
{{- end }}
{{- range .Values.extraVolumes }}
{{- $claims = append $claims (dig "persistentVolumeClaim" "claimName" "" .) }}
{{- $secrets = append $secrets (dig "secret" "secretName" "" .) }}
{{- $secrets = append $secrets (dig "csi" "nodePublishSecretRef" "name" "" .) }}
{{- range dig "projected" "sources" list . }}{{ $secrets = append $secrets (dig "secret" "name" "" .) }}{{ end }}
{{- end }}
{{- else }}
{{- $secrets = append $secrets (printf "%s-token" $name) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-reserved
  labels:
    {{- include "nexus.labels" . | nindent 4 }}
    nexus.runs/reserved: "true"
data:
  objects: |
    {{- range $kind, $names := dict "ServiceAccount" $accounts "Secret" $secrets "PersistentVolumeClaim" $claims "ConfigMap" $configMaps }}
    {{- range $names | compact | uniq }}
    {{ $kind }}/{{ . }}
    {{- end }}
    {{- end }}
