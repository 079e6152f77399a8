"""Values as text: Kubernetes quantities, sizes and times for people, and compressed JSON."""
