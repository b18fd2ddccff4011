{{- if include "nexus.isScaled" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "nexus.name" . }}-worker
  labels: {{- include "nexus.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels:
      {{- include "nexus.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
  template: {{- include "nexus.pod" (list . "worker") | nindent 4 }}
{{- end }}
