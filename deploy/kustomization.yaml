# kubectl apply -k deploy, after deploy/make_secrets.py. docs/cluster/deploy.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: elastrain

resources:
  - kubernetes/namespace.yaml
  - kubernetes/job-manager.yaml
  - kubernetes/services.yaml
  - kubernetes/node.yaml
  - kubernetes/nats.yaml
  - kubernetes/postgres.yaml
  - kubernetes/network.yaml

# Build deploy/Dockerfile, for nodes with EXTRAS=postgres,gpu, and name your registry here.
images:
  - {name: elastrain, newName: registry.example/elastrain, newTag: latest}
  - {name: elastrain-gpu, newName: registry.example/elastrain-gpu, newTag: latest}

patches:
  - path: kubernetes/every-service.yaml
    target: {labelSelector: app.kubernetes.io/component=service}

configMapGenerator:
  - name: nats
    files: [nats.conf]
  - name: settings
    literals:
      - ELASTRAIN_ADDRESS=job-manager:7410
      - ELASTRAIN_LOG_FORMAT=json

secretGenerator:
  - name: secrets
    envs: [.env]
  - name: certificates
    files: [secrets/tls/ca.pem, secrets/tls/server.pem, secrets/tls/server-key.pem]
  - name: authority
    files:
      - secrets/authority/ca.pem
      - secrets/authority/ca-key.pem
      - secrets/authority/server.pem
      - secrets/authority/server-key.pem
