# For KubeRay 1.6 or later. Push the images of deploy/Dockerfile to your registry, and name them here.
# KubeRay makes the token, and gives each pod shared memory up to its memory limit.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: callboard-runs }
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: ray.io/v1
kind: RayJob
metadata: { name: callboard }
spec:
  entrypoint: >-
    cd /job && callboard train ppo --config job.toml --out /runs/pendulum --resume --address auto
    --device cuda --learner-on role=learner --actors-on role=actor --buffers-on role=learner
    --metrics-host 0.0.0.0 --metrics-port 9400
  backoffLimit: 5 # Each retry gets a new cluster, and resumes.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: { mode: token }
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: { num-cpus: "0", disable-usage-stats: "true" }
      template:
        spec:
          securityContext: { runAsNonRoot: true, fsGroup: 1000 }
          containers:
            - name: head
              image: callboard:0.1.0
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: callboard, containerPort: 9400 }
              volumeMounts:
                - { name: runs, mountPath: /runs }
          volumes:
            - name: runs
              persistentVolumeClaim: { claimName: callboard-runs }
    workerGroupSpecs:
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels: { role: learner }
        rayStartParams: {}
        template:
          spec:
            securityContext: { runAsNonRoot: true, fsGroup: 1000 }
            containers:
              - name: learner
                image: callboard:0.1.0-cuda
                resources:
                  requests: { cpu: "4", memory: 16Gi }
                  limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: 1 }
      - groupName: actors
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        labels: { role: actor }
        rayStartParams: {}
        template:
          spec:
            securityContext: { runAsNonRoot: true, fsGroup: 1000 }
            containers:
              - name: actor
                image: callboard:0.1.0
                resources:
                  requests: { cpu: "4", memory: 4Gi }
                  limits: { cpu: "4", memory: 4Gi }
