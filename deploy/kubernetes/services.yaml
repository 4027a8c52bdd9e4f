apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-expander
  labels: {app.kubernetes.io/component: service}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: gpu-expander}
  template:
    metadata:
      labels: {app: gpu-expander, tier: control}
    spec:
      containers:
        - name: service
          args: [serve, gpu-expander, --listen, "0.0.0.0:7411", --mem-controller, "mem-controller:7412"]
          ports:
            - {name: grpc, containerPort: 7411}
          livenessProbe:
            exec: {command: [elastrain, health, "127.0.0.1:7411"]}
            periodSeconds: 20
            timeoutSeconds: 10
      volumes:
        - name: certificates
          secret: {secretName: certificates}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: planner
  labels: {app.kubernetes.io/component: service}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: planner}
  template:
    metadata:
      labels: {app: planner, tier: control}
    spec:
      containers:
        - name: service
          args: [serve, planner, --listen, "0.0.0.0:7413"]
          ports:
            - {name: grpc, containerPort: 7413}
          livenessProbe:
            exec: {command: [elastrain, health, "127.0.0.1:7413"]}
            periodSeconds: 20
            timeoutSeconds: 10
      volumes:
        - name: certificates
          secret: {secretName: certificates}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mem-controller
  labels: {app.kubernetes.io/component: service}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: mem-controller}
  template:
    metadata:
      labels: {app: mem-controller, tier: control}
    spec:
      containers:
        - name: service
          args: [serve, mem-controller, --listen, "0.0.0.0:7412"]
          ports:
            - {name: grpc, containerPort: 7412}
          livenessProbe:
            exec: {command: [elastrain, health, "127.0.0.1:7412"]}
            periodSeconds: 20
            timeoutSeconds: 10
      volumes:
        - name: certificates
          secret: {secretName: certificates}
---
apiVersion: v1
kind: Service
metadata:
  name: mem-controller
spec:
  selector: {app: mem-controller}
  ports:
    - {name: grpc, port: 7412}
