{{- with .Values.metrics.dashboards }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "autostage.name" $ }}-dashboards
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- include "autostage.labelsWith" (list $ (.labels | default (dict "grafana_dashboard" "1"))) | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- range $path, $_ := $.Files.Glob "dashboards/*.json" }}
  {{- /* The files name the operator's namespace in one hidden variable. */}}
  {{ base $path }}: |
    {{- $.Files.Get $path | replace "\"autostage-system\"" (quote $.Release.Namespace) | trim | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
