apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  replicas: 1
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres, tier: control}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: postgres
          image: postgres:15
          env:
            - {name: POSTGRES_USER, value: elastrain}
            - {name: POSTGRES_DB, value: elastrain}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: secrets, key: POSTGRES_PASSWORD}}
            # It wants an empty folder, and a new volume can hold lost+found.
            - {name: PGDATA, value: /var/lib/postgresql/data/elastrain}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, elastrain]}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: {app: postgres}
  ports:
    - {name: postgres, port: 5432}
