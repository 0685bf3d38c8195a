# A job with ckptfs as a native sidecar (Kubernetes 1.29 or newer), which starts before the trainer and
# gets SIGTERM only after it. Build `trainer` with deploy/Dockerfile on top of your training image, and:
#   kubectl create secret generic ckptfs --from-literal=CKPTFS_REMOTE=s3://team/run7 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl create configmap ckptfs --from-literal=config.toml='tier = "gold"'
apiVersion: batch/v1
kind: Job
metadata:
  name: run7
spec:
  backoffLimit: 20
  # A new pod waits until the old one has uploaded its last save and let go of the remote.
  podReplacementPolicy: Failed
  template:
    spec:
      restartPolicy: OnFailure
      # Shared by both containers. Allow for one save and its upload.
      terminationGracePeriodSeconds: 900
      # The mount tells a writer's close() from a forked child's by process id.
      shareProcessNamespace: true
      initContainers:
        - name: ckptfs
          image: trainer
          restartPolicy: Always
          # Add --must-exist once the volume is there, so that a wrong remote cannot start the run afresh.
          command: [ckptfs, mount, /ckptfs/mount, --store, /store/ckptfs, --foreground, --allow-other]
          # The rules say which checkpoints stay. Without them, the policy in the file or the volume applies.
          args: [--config=/etc/ckptfs/config.toml, --keep-last=3, --keep-daily=7]
          envFrom:
            - secretRef: {name: ckptfs}
          securityContext:
            privileged: true # Bidirectional propagation needs it.
          startupProbe:
            exec:
              command: [mountpoint, -q, /ckptfs/mount]
            periodSeconds: 2
            failureThreshold: 300
          resources:
            requests: {cpu: "2", memory: 1Gi}
          volumeMounts:
            - {name: shared, mountPath: /ckptfs, mountPropagation: Bidirectional}
            - {name: store, mountPath: /store}
            - {name: config, mountPath: /etc/ckptfs, readOnly: true}
      containers:
        - name: trainer
          image: trainer
          # `ckptfs run` heals when this container starts, and fails it unless its saves become durable.
          # `ckptfs-heal-exec` heals when torchrun restarts its workers.
          command: [ckptfs, run, /ckptfs/mount, --store, /store/ckptfs, --must-exist, --]
          args:
            - torchrun
            - --standalone
            - --nproc-per-node=gpu
            - --max-restarts=3
            - --no-python
            - ckptfs-heal-exec
            - /ckptfs/mount
            - python
            - train.py
            - --output-dir=/ckptfs/mount/run7
          envFrom:
            - secretRef: {name: ckptfs}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared, mountPath: /ckptfs, mountPropagation: HostToContainer}
            - {name: store, mountPath: /store}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Data loaders and NCCL need more than the 64 MiB that a container gets.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        - {name: shared, emptyDir: {}}
        - {name: config, configMap: {name: ckptfs}}
        # On the node's disk. It should hold three checkpoints.
        - {name: store, emptyDir: {}}
