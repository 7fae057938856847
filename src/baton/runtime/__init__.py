"""The process and its host: sockets, tasks, logs, child processes and trace events."""
