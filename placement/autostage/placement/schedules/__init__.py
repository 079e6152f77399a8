"""Pipeline schedules: the order of each stage's forward and backward passes in one step.

To add one, copy `gpipe.py`, list it in `table.py`, and add its name to `Schedule` in `api/resources/job.py`.
The API cannot read `ScheduleTraits`, so that file also lists the schedules that can shard and those that
split their backward passes; a test compares them. The runtime runs whatever order a plan lists.
"""
