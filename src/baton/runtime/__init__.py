"""Plumbing for a process and its host: sockets, tasks and their coordination, logs, child processes and traces."""
