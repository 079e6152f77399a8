"""A local cluster: a real control plane on loopback, and a kubelet that runs pods as processes."""
