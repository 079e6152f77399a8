{{- with .Values.metrics.alerts }}
{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "autostage.name" $ }}-alerts
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "autostage.labelsWith" (list $ .labels) | nindent 4 }}
spec: {{- include "autostage.rules" $ | nindent 2 }}
{{- end }}
{{- if .configMap }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "autostage.name" $ }}-alerts
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "autostage.labelsWith" (list $ .labels) | nindent 4 }}
data:
  autostage.rules.yaml: |
    {{- include "autostage.rules" $ | nindent 4 }}
{{- end }}
{{- end }}
