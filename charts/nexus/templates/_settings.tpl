{{- define "nexus.settings" -}}
{{- $settings := dict
  "host" "::" "port" 8080 "health-port" 9090 "data" "/var/lib/nexus" "log-format" "json"
  "placement" "/etc/nexus/settings/placement.yaml"
  "namespace" (include "nexus.runsNamespace" .)
  "public-url" (include "nexus.publicUrl" .)
  "no-auth" (not .Values.auth.enabled)
  "no-sync" (not .Values.sync.enabled) }}
{{- if .Values.signingKeys.existingSecret }}
{{- $_ := set $settings "signing-keys" "/etc/nexus/keys/signing-keys" }}
{{- else }}
{{- $_ := set $settings "signing-keys-secret" (printf "%s/%s-signing-keys" .Release.Namespace (include "nexus.name" .)) }}
{{- end }}
{{- with .Values.sync.alias }}{{ $_ := set $settings "sync-alias" . }}{{ end }}
{{- with .Values.objectStore.url }}{{ $_ := set $settings "object-store-url" . }}{{ end }}
{{- with .Values.auth.oidc }}
{{- if .issuer }}
{{- $_ := merge $settings (dict
  "oidc-issuer" .issuer "oidc-name-claim" .nameClaim "oidc-roles-claim" .rolesClaim "oidc-roles" .roles
  "oidc-audience" .audience "oidc-required-claims" .requiredClaims "oidc-private-issuer" .privateIssuer) }}
{{- if .clientId }}{{ $_ := merge $settings (dict "oidc-client-id" .clientId "oidc-scopes" .scopes) }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml (mergeOverwrite $settings .Values.settings) }}
{{- end -}}

{{/* These credentials were given as values, and not in the operator's own Secrets. */}}
{{- define "nexus.credentials" -}}
{{- $given := dict
  "NEXUS_DATABASE_URL" .Values.database.url "NEXUS_REDIS_URL" .Values.redis.url
  "AWS_ACCESS_KEY_ID" .Values.objectStore.accessKeyId "AWS_SECRET_ACCESS_KEY" .Values.objectStore.secretAccessKey }}
{{- range $name, $value := $given }}
{{- if $value }}
{{ $name }}: {{ b64enc $value | quote }}
{{- end }}
{{- end }}
{{- end -}}
