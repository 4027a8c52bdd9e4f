apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: job-manager
  labels: {app.kubernetes.io/component: service}
spec:
  # A second one would refuse to start.
  replicas: 1
  serviceName: job-manager
  selector:
    matchLabels: {app: job-manager}
  template:
    metadata:
      labels: {app: job-manager, tier: control}
    spec:
      containers:
        - name: service
          args: [serve, job-manager, --listen, "0.0.0.0:7410", --dashboard-port, "7414"]
          env:
            - name: ELASTRAIN_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: ELASTRAIN_ADMIN_TOKEN}}
            - name: ELASTRAIN_JOIN_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: ELASTRAIN_JOIN_TOKEN}}
            - name: ELASTRAIN_SECRETS_KEY
              valueFrom: {secretKeyRef: {name: secrets, key: ELASTRAIN_SECRETS_KEY}}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: secrets, key: POSTGRES_PASSWORD}}
            - name: ELASTRAIN_DATABASE_URL
              value: postgresql://elastrain:$(POSTGRES_PASSWORD)@postgres:5432/elastrain
          ports:
            - {name: grpc, containerPort: 7410}
            - {name: https, containerPort: 7414}
            - {name: notebooks, containerPort: 7416}
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 20
            timeoutSeconds: 10
          volumeMounts:
            - {name: state, mountPath: /var/lib/elastrain}
      volumes:
        # With the authority's key, so that it can renew its certificate.
        - name: certificates
          secret: {secretName: authority}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: job-manager
spec:
  selector: {app: job-manager}
  ports:
    - {name: grpc, port: 7410}
    - {name: https, port: 7414}
    - {name: notebooks, port: 7416}
