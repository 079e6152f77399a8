"""What is installed into a sandbox once its control plane is ready."""
