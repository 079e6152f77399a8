"""The resources and documents that Autostage's processes share. Nothing here imports torch or Kubernetes."""
