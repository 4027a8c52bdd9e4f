# Of the control plane, jobs and people reach only the job manager.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: control
spec:
  podSelector:
    matchLabels: {tier: control}
  ingress:
    - from:
        - podSelector:
            matchLabels: {tier: control}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: job-manager
spec:
  podSelector:
    matchLabels: {app: job-manager}
  ingress:
    - ports: [{port: grpc}, {port: https}, {port: notebooks}]
---
# Only other nodes reach a node's workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nodes
spec:
  podSelector:
    matchLabels: {app: node}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: node}
