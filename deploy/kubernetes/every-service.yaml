# What the four services share. Kustomize merges it into each, whatever its kind and name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: elastrain
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: ELASTRAIN_SERVICE_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: ELASTRAIN_SERVICE_TOKEN}}
            - name: NATS_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: NATS_TOKEN}}
            - {name: ELASTRAIN_NATS_URL, value: "tls://$(NATS_TOKEN)@nats:4222"}
            - {name: ELASTRAIN_TLS_DIR, value: /etc/elastrain/tls}
          # Kubernetes's own gRPC probes cannot use TLS.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 300
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: certificates, mountPath: /etc/elastrain/tls, readOnly: true}
