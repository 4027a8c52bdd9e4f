apiVersion: apps/v1
kind: Deployment
metadata:
  name: nats
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: nats}
  template:
    metadata:
      labels: {app: nats, tier: control}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsUser: 10001, runAsNonRoot: true}
      containers:
        - name: nats
          image: nats:2.10-alpine
          args: [nats-server, --config, /etc/nats/nats.conf, --store_dir, /var/lib/nats]
          env:
            - name: NATS_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: NATS_TOKEN}}
          ports:
            - {name: nats, containerPort: 4222}
          readinessProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          volumeMounts:
            - {name: settings, mountPath: /etc/nats, readOnly: true}
            - {name: certificates, mountPath: /etc/elastrain/tls, readOnly: true}
            - {name: stream, mountPath: /var/lib/nats}
      volumes:
        - name: settings
          configMap: {name: nats}
        - name: certificates
          secret: {secretName: certificates}
        # Events only wake the services, so nothing is lost with it.
        - name: stream
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector: {app: nats}
  ports:
    - {name: nats, port: 4222}
