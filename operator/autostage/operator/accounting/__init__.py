"""What the cluster has and who holds it: nodes, pods, queues, quotas and priorities."""
