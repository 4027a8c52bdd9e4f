apiVersion: v1
kind: Namespace
metadata:
  name: elastrain
  labels:
    # The node daemon needs the host's pids and a folder of the host's.
    pod-security.kubernetes.io/enforce: privileged
