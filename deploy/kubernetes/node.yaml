# Runs on each machine with the label elastrain=node, and takes all of its GPUs.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  # Workers run inside this pod and end with it, so an admin drains a node and then deletes its pod.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: node}
  template:
    metadata:
      labels: {app: node}
    spec:
      nodeSelector: {elastrain: node}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      runtimeClassName: nvidia
      # NVML names processes by the host's pids. Without those, no memory could be traced to its job.
      hostPID: true
      terminationGracePeriodSeconds: 120
      # Jobs could read the token.
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: node
          image: elastrain-gpu
          args: [serve, node, --name, $(NODE_NAME), --host, $(POD_IP), --isolate-users, --stop-workers]
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: ELASTRAIN_JOIN_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: ELASTRAIN_JOIN_TOKEN}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          # The kubelet has the kernel kill a whole container when one of its processes runs out of memory.
          # This turns that off for this pod, whose cgroup spells its id with - or _, so only that job ends.
          lifecycle:
            postStart:
              exec:
                command:
                  - sh
                  - -c
                  - >-
                    find /root/cgroups -path "*pod`echo $POD_UID | tr - '?'`*" -name memory.oom.group
                    -exec sh -c 'echo 0 > "$1"' sh {} \; || true
          # No liveness probe: an outage of the job manager must not end the workers.
          readinessProbe:
            exec: {command: [sh, -c, 'elastrain health --node "$NODE_NAME"']}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            runAsUser: 0
          volumeMounts:
            - {name: state, mountPath: /var/lib/elastrain}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cgroups, mountPath: /root/cgroups} # where no job's account can enter
      volumes:
        - name: state
          hostPath: {path: /var/lib/elastrain-node, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: shared-memory
          emptyDir: {medium: Memory}
