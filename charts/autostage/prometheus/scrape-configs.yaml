# For a Prometheus without Prometheus Operator: entries of its scrape_configs. The sandbox runs on these.
# They follow the chart's scrape annotations. Prometheus needs the right to list and watch pods.
- job_name: autostage-operator
  kubernetes_sd_configs:
    - role: pod
      namespaces:
        names: [autostage-system]
      selectors:
        - role: pod
          label: app.kubernetes.io/name=autostage,app.kubernetes.io/component=operator
  relabel_configs: &annotated
    - action: keep
      source_labels:
        - __meta_kubernetes_pod_annotation_prometheus_io_scrape
        - __meta_kubernetes_pod_phase
      regex: true;Running
    - source_labels: [__address__, __meta_kubernetes_pod_annotation_prometheus_io_port]
      regex: (.+?)(?::\d+)?;(\d+)
      replacement: $1:$2
      target_label: __address__
    - source_labels: [__meta_kubernetes_namespace]
      target_label: namespace
    - source_labels: [__meta_kubernetes_pod_name]
      target_label: pod
    - action: labelmap
      regex: __meta_kubernetes_pod_label_(autostage_dev_job)

# These pods run tenants' code. It may neither flood Prometheus, nor speak for another job or for the operator.
- job_name: autostage-stages
  honor_labels: false
  honor_timestamps: false
  follow_redirects: false
  sample_limit: 1000
  label_limit: 30
  label_name_length_limit: 200
  label_value_length_limit: 200
  kubernetes_sd_configs:
    - role: pod
      selectors:
        - role: pod
          label: autostage.dev/role=train
  relabel_configs: *annotated
  metric_relabel_configs:
    - action: keep
      source_labels: [__name__]
      regex: autostage_(training|stage)_.+
