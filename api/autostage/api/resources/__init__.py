"""The Kubernetes resources: Autostage's own two, their validation rules, and parts of the core ones."""
