{{- if include "nexus.isControl" . }}
{{- $name := include "nexus.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels:
    {{- include "nexus.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A pod that has lost its database must still be scraped.
  ports: [{name: health, port: 9090, targetPort: health}]
  selector: {{- include "nexus.selector" . | nindent 4 }}
{{- $labels := merge (include "nexus.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "nexus.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints: [{port: health, path: /metrics}]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- include "nexus.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  nexus.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
