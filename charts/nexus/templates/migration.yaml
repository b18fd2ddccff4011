{{- /* A single pod migrates as it starts. A hook runs before the release's own Secret and accounts exist, so it brings its own. */ -}}
{{- if include "nexus.isScaled" . }}
{{- $name := printf "%s-migrate" (include "nexus.name" .) }}
{{- if not .Values.database.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
data:
  NEXUS_DATABASE_URL: {{ b64enc .Values.database.url | quote }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    {{- with .Values.serviceAccountAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "nexus.labels" . | nindent 8 }}
        app.kubernetes.io/component: migrate
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ mergeOverwrite (dict) .Values.podAnnotations .Values.migration.podAnnotations | toJson }}
    spec:
      {{- include "nexus.podBasics" . | nindent 6 }}
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      containers:
        - name: migrate
          {{- include "nexus.containerBasics" . | nindent 10 }}
          args: [migrate]
          env:
            {{- include "nexus.urlVariable" (list "NEXUS_DATABASE_URL" .Values.database $name) | nindent 12 }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          resources: {{ toJson .Values.worker.resources }}
          volumeMounts: {{ toJson .Values.extraVolumeMounts }}
      volumes: {{ toJson .Values.extraVolumes }}
{{- end }}
