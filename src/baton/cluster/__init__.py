"""Starting and watching the processes of a deployment."""
