"""Runs a job's `Making` on a worker, in a process of its own, with a line to the driver.

On the driver    placing.py   Decides where.
                 escort.py    Answers the job's calls: for the cache, shards and slots.
                 courier.py   Answers those for files.
On the worker    process.py   Starts the job, whose steps use worker_context.py and worker_desk.py.
"""
