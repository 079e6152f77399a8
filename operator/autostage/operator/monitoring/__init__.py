"""The Prometheus metrics of jobs, queues, tenants and nodes. To add a metric, start here.

A value that can be read from the cluster's state goes in the collector for its subject, or in a new one with
a line in `collectors.py`. Collectors compute their series at each scrape, so a series goes with its object. A
count of something that happens to a job goes in `transitions.py`. Only the timings and errors of the
operator's own loops are elsewhere, in `core/metrics.py`.
"""
