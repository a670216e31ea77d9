# Moves the deployment of kubernetes.yaml to a GPU. The cluster needs NVIDIA's device plugin.
# kubectl patch deployment dropnet --patch-file serve/kubernetes-gpu.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dropnet
spec:
  replicas: 1
  selector:
    matchLabels: { app: dropnet }
  # The old pod goes first, since the new one may need its GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: dropnet
          # Build the Dockerfile's gpu target, push it to your registry, and name it here.
          image: registry.invalid/dropnet:0.1.0-gpu
          resources:
            requests: { memory: 4Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
