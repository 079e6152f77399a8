"""What a pod tells the operator and Prometheus."""
