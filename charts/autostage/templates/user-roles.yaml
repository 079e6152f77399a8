# These add jobs to the built-in roles. Without them, only a cluster's administrator could apply one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "autostage.name" . }}-view
  labels:
    {{- include "autostage.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [autostage.dev]
    resources: [autoparalleljobs, autoparalleljobs/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "autostage.name" . }}-edit
  labels:
    {{- include "autostage.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [autostage.dev]
    resources: [autoparalleljobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
# Queues belong to no namespace, so only a ClusterRoleBinding can grant this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "autostage.name" . }}-view-queues
  labels: {{- include "autostage.labels" . | nindent 4 }}
rules:
  - apiGroups: [autostage.dev]
    resources: [autoparallelqueues]
    verbs: [get, list, watch]
