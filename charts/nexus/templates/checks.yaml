{{- /* Refuses combinations of values that the schema cannot explain well. It renders nothing. */ -}}
{{- if include "nexus.isScaled" . }}
{{- if include "nexus.needsVolume" . }}
{{- fail "With redis, several pods share the work: set database.url (or database.existingSecret) and objectStore.url too." }}
{{- end }}
{{- else if .Values.api.autoscaling.enabled }}
{{- fail "api.autoscaling needs the scaled install: set database, redis and objectStore." }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "ingress.enabled needs ingress.host." }}
{{- end }}
{{- with .Values.auth.oidc }}
{{- if and (or .issuer .audience .roles) (not (and .issuer .audience .roles $.Values.auth.enabled)) }}
{{- fail "OIDC needs all of auth.oidc.issuer, auth.oidc.audience and auth.oidc.roles, and auth.enabled." }}
{{- end }}
{{- if and (hasKey .roles "*") (not (or .requiredClaims .privateIssuer)) }}
{{- fail "The role for \"*\" would go to anyone who can sign in at the issuer. Set auth.oidc.requiredClaims, or auth.oidc.privateIssuer if only your own people can." }}
{{- end }}
{{- end }}
{{- if ne (empty .Values.objectStore.accessKeyId) (empty .Values.objectStore.secretAccessKey) }}
{{- fail "Set both objectStore.accessKeyId and objectStore.secretAccessKey, or neither." }}
{{- end }}
{{- if gt (int .Values.api.autoscaling.minReplicas) (int .Values.api.autoscaling.maxReplicas) }}
{{- fail "api.autoscaling.minReplicas is above maxReplicas." }}
{{- end }}
{{- $live := lookup "apps/v1" "Deployment" .Release.Namespace (include "nexus.name" .) }}
{{- if and (include "nexus.isScaled" .) (eq (dig "spec" "strategy" "type" "" $live) "Recreate") (dig "spec" "replicas" 0 $live) }}
{{- fail (printf "A single pod needs its database to itself, so no scaled pod can start beside it. First run: kubectl scale -n %s deploy/%s --replicas 0" .Release.Namespace (include "nexus.name" .)) }}
{{- end }}
{{- /* Kubernetes would delete a token Secret whose account is changed, and Helm would not notice. */}}
{{- $token := printf "%s-token" (include "nexus.name" .) }}
{{- $account := include "nexus.pipelineAccount" . }}
{{- if not (include "nexus.isControl" .) }}
{{- if ne $account (lookup "v1" "Secret" .Release.Namespace $token | dig "metadata" "annotations" "kubernetes.io/service-account.name" $account) }}
{{- fail (printf "The shard gets a new account, %s, and so needs a new kubeconfig after this upgrade. First run: kubectl delete secret -n %s %s" $account .Release.Namespace $token) }}
{{- end }}
{{- end }}
