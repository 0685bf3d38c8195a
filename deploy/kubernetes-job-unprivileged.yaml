# A job for a cluster that allows no privileges and has no /dev/fuse. It meets the "restricted" Pod Security
# Standard. docs/reference/without-fuse.md says which promises are weaker than a mount's.
# Build `trainer` with deploy/Dockerfile on top of your training image, and:
#   kubectl create secret generic ckptfs --from-literal=CKPTFS_REMOTE=s3://team/run7 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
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
      restartPolicy: Never
      # Allow for one save, its copy and its upload.
      terminationGracePeriodSeconds: 900
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: trainer
          # Add --must-exist once the volume is there, so that a wrong remote cannot start the run afresh.
          command: [ckptfs, run, /work/checkpoints, --no-fuse, --store, /work/store, --keep-last=3, --]
          args: [torchrun, --standalone, --nproc-per-node=gpu, train.py, --output-dir=/work/checkpoints/run7]
          env:
            - {name: HOME, value: /work}
          envFrom:
            - secretRef: {name: ckptfs}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Data loaders and NCCL need more than the 64 MiB that a container gets.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        # On the node's disk. It holds what the job keeps, and the store's copy of about three checkpoints.
        # They are in one volume so that the copies can be reflinks.
        - {name: work, emptyDir: {}}
